"""Sweep `multi_reduce` over the benchmark's tensors. Run as `python tools/sweep_reduce.py`."""

import itertools
import math

import torch
from sweep import Cell, sweep

import tilework as tw
from tilework.bench.reduce import CASES, FIVE, Case


def reduce_cell(case: Case) -> Cell:
    rows = math.prod(size for dim, size in enumerate(case.shape) if dim not in case.dims)
    along_rows = len(case.shape) - 1 in case.dims

    def policies(default: tw.ReducePolicy) -> dict[str, tw.ReducePolicy]:
        tiles = (
            [(1, 256), (4, 256), (1, 1024), (1, 2048)]
            if along_rows
            else [(64, 16), (128, 8), (256, 4), (128, 16)]
        )
        trials = {}
        for (height, width), unroll, waves in itertools.product(tiles, (2, 4, 8), (2, 4, 8, 16)):
            splits = max(1, 132 * waves * height // rows)
            policy = tw.ReducePolicy(height, width, height * width // 256, unroll, splits)
            trials[f"{height}x{width} unroll {unroll} splits {splits}"] = policy
        return trials

    def inputs(device: str) -> list[tuple]:
        return [
            (torch.randn(case.shape, dtype=torch.bfloat16, device=device), FIVE, case.dims) for _ in range(4)
        ]

    return Cell(str(case), tw.multi_reduce, inputs, policies)


if __name__ == "__main__":
    sweep([reduce_cell(case) for case in CASES["cuda"]])
