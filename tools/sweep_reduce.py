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
            [(1, 256), (1, 512), (1, 1024), (1, 2048)]
            if along_rows
            else [(64, 8), (256, 2), (64, 16), (128, 8), (256, 4), (64, 32)]
        )
        trials = {}
        for (height, width), in_warp, stages, waves in itertools.product(
            tiles, (256, 512), (3, 5), (2, 4, 8, 16, 32)
        ):
            splits = min(max(1, 132 * waves * height // rows), 4096)
            policy = tw.ReducePolicy(height, width, max(1, height * width // in_warp), stages, splits)
            trials[f"{height}x{width} warps {policy.warps} stages {stages} splits {splits}"] = policy
        return trials

    def inputs(device: str) -> list[tuple]:
        return [
            (torch.randn(case.shape, dtype=torch.bfloat16, device=device), FIVE, case.dims) for _ in range(4)
        ]

    return Cell(str(case), tw.multi_reduce, inputs, policies)


if __name__ == "__main__":
    sweep([reduce_cell(case) for case in CASES["cuda"]])
