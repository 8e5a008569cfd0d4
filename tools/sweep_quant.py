"""Sweep `smoothquant` over the benchmark's sizes and the layer's. Run as `python tools/sweep_quant.py`."""

import itertools

import torch
from sweep import Cell, sweep

import tilework as tw
from tilework.bench.quant import CASES
from tilework.runtime.sizes import power_of_two

UNSMOOTHED = [(65536, 256), (65536, 768), (8192, 2048), (16384, 14336)]


def quant_cell(rows: int, columns: int, smooths: bool) -> Cell:
    def policies(default: tw.QuantPolicy) -> dict[str, tw.QuantPolicy]:
        trials = {"two passes": tw.QuantPolicy("two_pass", 1, 8, 2048)}
        for warps, in_lane in itertools.product((2, 4, 8, 16), (8, 16, 32, 64)):
            if height := 32 * warps * in_lane // power_of_two(columns):
                trials[f"{height} rows, {warps} warps"] = tw.QuantPolicy("block_per_row", height, warps)
        return trials

    def inputs(device: str) -> list[tuple]:
        smooth = torch.rand(columns, device=device) if smooths else None
        return [(torch.randn(rows, columns, dtype=torch.bfloat16, device=device), smooth) for _ in range(7)]

    return Cell(f"{rows} x {columns}", tw.smoothquant, inputs, policies)


if __name__ == "__main__":
    sweep([quant_cell(*case, case not in UNSMOOTHED) for case in [*CASES["cuda"], *UNSMOOTHED]])
