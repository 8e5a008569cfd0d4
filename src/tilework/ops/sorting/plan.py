"""From a Sort and its Policy to launches."""

from collections.abc import Iterator
from typing import Any

import torch

from tilework.ops.sorting.epilogue import CompactLayout
from tilework.ops.sorting.kernel import count_kernel, place_kernel, scan_kernel
from tilework.ops.sorting.pipeline import PIPELINES, Chunks, Routes
from tilework.ops.sorting.policy import SortingPolicy
from tilework.ops.sorting.problem import Sort
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.sizes import ceil_div, power_of_two
from tilework.tile.table import tile_table
from tilework.tile.window import matrix

_RECOUNTED_AT_ONCE = 1024  # routes
_SUMMED_AT_ONCE = 8192  # counts
_SCAN_ROWS, _SCAN_BINS = 1024, 4  # narrow, so that a few hundred experts still make many blocks

_REASONS = {
    "recount": "every block counts all routes, which for few routes beats another launch",
    "sum_counts": "every block adds up the chunks' counts, which for few chunks beats a scan",
    "read_scan": "counts are scanned once, so the work grows only with the routes",
}


def sorted_routes(sort: Sort) -> Buffer:
    return Buffer.dense("sorted_routes", (sort.routes,), torch.int32)


def compact_layout(sort: Sort, tile_height: int) -> CompactLayout:
    return CompactLayout(
        numbers=sorted_routes(sort),
        rows=Buffer.dense("route_rows", (sort.routes,), torch.int32),
        tiles=tile_table(sort.routes, sort.experts, tile_height),
    )


def sorting_arguments(sort: Sort, policy: SortingPolicy) -> dict[str, Any]:
    tokens, k = sort.ids.shape
    count = ceil_div(sort.routes, policy.chunk)
    recounts = policy.pipeline == "recount"
    return {
        "routes": Routes(
            matrix(sort.ids),
            Varying(tokens),
            max(k, 1),
            sort.experts,
            sort.bins,
            sort.enabled,
            sort.token_limit,
        ),
        "chunks": Chunks(
            total=Varying(count),
            size=policy.chunk,
            width=power_of_two(policy.chunk),
            histograms=None if recounts else Buffer.dense("histograms", (count + 1, sort.bins), torch.int32),
            step=_RECOUNTED_AT_ONCE if recounts else _SUMMED_AT_ONCE // sort.bins,
        ),
    }


def counting_launches(sort: Sort, policy: SortingPolicy) -> Iterator[Launch]:
    if policy.pipeline != "recount":
        arguments = sorting_arguments(sort, policy)
        yield Launch("count routes", count_kernel, arguments["chunks"].total, arguments, policy.warps)


def placing_launches(
    sort: Sort, policy: SortingPolicy, gpu: Gpu, layout: Any, epilogue: Any
) -> Iterator[Launch]:
    """What follows the counting."""
    arguments = sorting_arguments(sort, policy)
    overlap = gpu.overlaps_launches
    if policy.pipeline == "read_scan":
        tile = {"ROWS": _SCAN_ROWS, "BINS": _SCAN_BINS, "OVERLAP": overlap}
        yield Launch(
            "scan counts", scan_kernel, sort.bins // _SCAN_BINS, arguments | tile, 8, overlap=overlap
        )
    parts = {
        "layout": layout,
        "PIPELINE": PIPELINES[policy.pipeline],
        "EPILOGUE": epilogue,
        "OVERLAP": overlap,
    }
    yield Launch(
        "place routes",
        place_kernel,
        arguments["chunks"].total,
        arguments | parts,
        policy.warps,
        overlap=overlap,
        notes={
            "pipeline": f"{policy.pipeline}: {_REASONS[policy.pipeline]}",
            "tile": f"{policy.chunk} routes",
        },
    )
