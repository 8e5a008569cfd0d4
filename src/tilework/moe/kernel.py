"""The device code that only the layer needs: routing fused with the sort, act-order, and the final sum."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.ops.quant.partitioner import Rows
from tilework.ops.routing.kernel import route_block
from tilework.ops.routing.pipeline import Router, RowTiling
from tilework.ops.sorting.epilogue import CompactLayout, Ranked, write_compact
from tilework.ops.sorting.kernel import store_histogram
from tilework.ops.sorting.pipeline import Chunks, Routes, keep_valid
from tilework.runtime.buffer import Buffer
from tilework.tile.order import await_previous_kernel
from tilework.tile.scan import one_to_a_lane, rank_among_equals
from tilework.tile.table import TileTable, read_tile
from tilework.tile.window import Matrix, addresses


@triton.jit
def route_and_sort_kernel(
    router: Router,
    weights: Matrix,
    ids: Matrix,
    tiling: RowTiling,
    routes: Routes,
    chunks: Chunks,
    layout: CompactLayout,
    OVERLAP: tl.constexpr,
) -> None:
    """Top-k, then a histogram of the block's routes. If it is the only block, it sorts them outright."""
    await_previous_kernel(OVERLAP)
    chosen = one_to_a_lane(route_block(router, weights, ids, tiling).ravel())
    places = tl.arange(0, tiling.rows * tiling.slots)
    tokens, slots = tl.program_id(0) * tiling.rows + places // tiling.slots, places % tiling.slots
    numbers, exists = tokens * router.k + slots, (tokens < router.tokens) & (slots < router.k)
    experts, valid = keep_valid(routes, chosen, exists)
    counts = tl.histogram(experts, routes.bins, valid)
    if chunks is not None:
        store_histogram(routes, chunks, counts)
    else:
        chunk = Ranked(numbers, experts, rank_among_equals(tl.where(valid, experts, -1)), exists, valid)
        write_compact(layout, routes, chunk, counts)


class SortedTiles(NamedTuple):
    table: TileTable
    routes: Buffer
    capacity: int
    k: tl.constexpr


@triton.jit
def rows_of_tiles(numbers: tl.tensor, exists: tl.tensor, lookup: SortedTiles) -> Rows:
    """For the quantisation kernel: find each sorted row's token and expert through the tile table."""
    tile = numbers // lookup.table.height
    expert, first, end = read_tile(lookup.table, tl.minimum(tile, lookup.capacity - 1))
    row = first + numbers % lookup.table.height
    live = exists & (tile < tl.load(lookup.table.used)) & (row < end)
    return Rows(tl.load(lookup.routes + row, live, other=0) // lookup.k, expert, live, 0, row, live)


@triton.jit
def reorder_kernel(
    x: Matrix,
    order: Matrix,
    out: Matrix,
    tiles: SortedTiles,
    hidden: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy each sorted row's token, with its inputs in its expert's order.

    Gathering along K inside the GEMM would cost it cp.async, and would be repeated for every column tile.
    """
    await_previous_kernel(OVERLAP)
    blocks = tl.cdiv(hidden, WIDTH)
    numbers = tl.program_id(0) // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    token, expert, live, _, row, _ = rows_of_tiles(numbers, numbers >= 0, tiles)
    live &= columns < hidden
    sources = tl.load(addresses(order, expert, columns), live, other=0)
    # An order can be overwritten after it was checked, and must not lead outside x.
    values = tl.load(addresses(x, token, sources), live & (sources >= 0) & (sources < hidden), other=0.0)
    tl.store(addresses(out, row, columns), values, live)


@triton.jit
def weighted(accumulator: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return accumulator * weight


@triton.jit
def combine_kernel(
    weighted_routes: Matrix,
    places: tl.tensor,
    limit: tl.tensor,
    shared: tl.tuple,
    out: Matrix,
    hidden: tl.tensor,
    K: tl.constexpr,
    SCATTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add a token's routes in the order of their slots, then the shared experts, so the bits never vary.

    `places` has each route's sorted row or, without a sort, its expert. One outside `[0, limit)` was skipped.
    """
    await_previous_kernel(OVERLAP)
    blocks = tl.cdiv(hidden, WIDTH)
    token = tl.program_id(0) // blocks
    columns = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for slot in tl.range(K, loop_unroll_factor=8):
        route = token * K + slot
        row = tl.load(places + route)
        # A skipped route is loaded and then dropped: masking by `exists` would serialise the two loads.
        exists = (row >= 0) & (row < limit)
        source = addresses(weighted_routes, route if SCATTERED else tl.where(exists, row, 0), columns)
        total += tl.where(exists, tl.load(source, columns < hidden).to(tl.float32), 0.0)
    if shared is not None:
        for place in tl.static_range(len(shared)):
            total += tl.load(shared[place] + tl.cast(token, tl.int64) * hidden + columns, columns < hidden)
    tl.store(addresses(out, token, columns), total, columns < hidden)
