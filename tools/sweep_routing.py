"""Sweep top-k and the sort over the benchmark's sizes. Run as `python tools/sweep_routing.py`."""

import torch
from sweep import Cell, sweep

import tilework as tw
from tilework.bench.routing import CASES
from tilework.ops.sorting.api import sort_flat


def topk_cell(experts: int, k: int, tokens: int) -> Cell:
    def policies(default: tw.RoutingPolicy) -> dict[str, tw.RoutingPolicy]:
        unit = max(1, 128 // experts)
        shapes = [(unit, 1), (2 * unit, 2), (8 * unit, 4), (8 * unit, 8), (16 * unit, 16)]
        return {
            f"{rows} rows, {warps} warps": tw.RoutingPolicy("warp_per_row", rows, warps)
            for rows, warps in shapes
        }

    def call(logits, policy):
        return tw.topk_softmax(logits, k, renormalize=True, policy=policy)

    def inputs(device: str) -> list[tuple]:
        return [(torch.randn(tokens, experts, device=device),)] * 20

    return Cell(f"top-k {experts} {k} {tokens}", call, inputs, policies)


def sort_cell(experts: int, k: int, tokens: int) -> Cell:
    def policies(default: tw.SortingPolicy) -> dict[str, tw.SortingPolicy]:
        pipelines = ["recount"] if tokens <= 128 else ["sum_counts", "read_scan"]
        shapes = (
            [(32, 4), (32, 8), (64, 8), (128, 8), (128, 16)]
            if tokens <= 128
            else [(64, 2), (64, 4), (128, 4), (128, 8)]
        )
        return {f"{name} {shape}": tw.SortingPolicy(name, *shape) for name in pipelines for shape in shapes}

    def call(ids, policy):
        return sort_flat(ids, 64, experts, None, False, False, policy=policy)

    def inputs(device: str) -> list[tuple]:
        return [(torch.randn(tokens, experts, device=device).topk(k).indices.int(),)] * 20

    return Cell(f"sort {experts} {k} {tokens}", call, inputs, policies)


if __name__ == "__main__":
    sweep([cell(*case) for cell in (topk_cell, sort_cell) for case in CASES])
