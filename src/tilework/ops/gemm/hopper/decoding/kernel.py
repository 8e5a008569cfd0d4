"""The Hopper GEMM for packed weights: persistent and warp-specialised, like the one for floats.

Only wgmma's A can come from registers, where weights are decoded. So it computes the transpose: b's columns
are wgmma's M, in units of 64, and a's rows are its N. That N follows the rows that a tile really has. A
producer fills a ring with codes, scales and a. Each consumer warpgroup decodes and multiplies its own units.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilework.ops.gemm.common.arguments import Extent, Factors, Fusion, Operand, Tile, Tiling
from tilework.ops.gemm.common.partitioner import find_tile
from tilework.ops.gemm.hopper.decoding import epilogue, loads, products, split
from tilework.ops.gemm.hopper.decoding.arguments import Ring, Staging, Table
from tilework.tile.order import await_previous_kernel


@gluon.jit
def decoding_kernel(
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    partials: Operand,
    entries: Table,
    scales: Table,
    b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    ring = loads.make_ring(factors, b_map, tiling, staging)
    await_previous_kernel(OVERLAP)
    rows = extent.row_tiles if extent.table is None else gl.load(extent.table.used)
    if gl.program_id(0) < rows * tl.cdiv(extent.columns, tiling.width) * tiling.splits:
        if staging.consumers == 1:
            gl.warp_specialize(
                [
                    (_consume, (ring, rows, factors, extent, fusion, partials, tiling, staging, STORE, 0)),
                    (_produce, (ring, rows, factors, extent, entries, scales, b_map, tiling, staging)),
                ],
                [4],
                [staging.producer_registers],
            )
        else:
            gl.warp_specialize(
                [
                    (_consume, (ring, rows, factors, extent, fusion, partials, tiling, staging, STORE, 0)),
                    (_consume, (ring, rows, factors, extent, fusion, partials, tiling, staging, STORE, 1)),
                    (_produce, (ring, rows, factors, extent, entries, scales, b_map, tiling, staging)),
                ],
                [4, 4],
                [staging.consumer_registers, staging.producer_registers],
            )


@gluon.jit
def _own_tiles(row_tiles: tl.tensor, extent: Extent, tiling: Tiling, staging: Staging) -> tl.tuple:
    """This block's first tile, its end and its stride."""
    tiles = row_tiles * tl.cdiv(extent.columns, tiling.width) * tiling.splits
    block, blocks = gl.program_id(0), gl.num_programs(0)
    if staging.in_runs:
        share, longer = tiles // blocks, tiles % blocks
        first = block * share + min(block, longer)
        return first, first + share + (block < longer), 1
    else:
        return block, tiles, blocks


@gluon.jit
def _produce(
    ring: Ring,
    row_tiles: tl.tensor,
    factors: Factors,
    extent: Extent,
    entries: Table,
    scales: Table,
    b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    taken = 0
    first, end, stride = _own_tiles(row_tiles, extent, tiling, staging)
    upcoming = find_tile(first, row_tiles, factors, extent, tiling)
    for index in range(first, end, stride):
        tile = upcoming  # looked up one tile ahead, to hide the latency of reading the table
        upcoming = find_tile(min(index + stride, end - 1), row_tiles, factors, extent, tiling)
        if tile.first_row < tile.end_row:
            loads.load_tile(ring, taken, factors, extent, tile, entries, scales, b_map, tiling, staging)
            taken += tile.end_step - tile.first_step
        loads.warm_table(entries, extent, upcoming, tiling)
        loads.warm_table(scales, extent, upcoming, tiling)


@gluon.jit
def _consume(
    ring: Ring,
    row_tiles: tl.tensor,
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    partials: Operand,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    taken = 0
    first, end, stride = _own_tiles(row_tiles, extent, tiling, staging)
    upcoming = find_tile(first, row_tiles, factors, extent, tiling)
    for index in range(first, end, stride):
        tile = upcoming
        upcoming = find_tile(min(index + stride, end - 1), row_tiles, factors, extent, tiling)
        if tile.first_row < tile.end_row:
            height = _height_of(tile, tiling, staging)
            for halved in gl.static_range(staging.heights):
                if staging.heights == 1 or height == tiling.rows >> halved:
                    _compute(
                        ring,
                        taken,
                        factors,
                        extent,
                        fusion,
                        partials,
                        tile,
                        tiling,
                        staging,
                        STORE,
                        CONSUMER,
                        halved,
                    )
            taken += tile.end_step - tile.first_step


@gluon.jit
def _compute(
    ring: Ring,
    taken: tl.tensor,
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    partials: Operand,
    tile: Tile,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    CONSUMER: gl.constexpr,
    HALVED: gl.constexpr,
) -> None:
    FIRST: gl.constexpr = CONSUMER * staging.units
    blank, steps = products.blank_accumulator(factors, tiling.rows >> HALVED), tile.end_step - tile.first_step
    if tiling.splits == 1:
        fetched = epilogue.fetch_vectors(blank, fusion, extent, tile, FIRST, staging.units)
    accumulators = products.multiply_tile(ring, taken, steps, blank, factors, tiling, staging, FIRST)
    if tiling.splits == 1:
        epilogue.finish_units(accumulators, fetched, fusion, extent, tile, STORE, FIRST)
    else:
        split.store_partials(accumulators, partials, tile, tiling, FIRST)


@gluon.jit
def _height_of(tile: Tile, tiling: Tiling, staging: Staging) -> tl.tensor:
    """The least of the kernel's heights that holds the tile's rows."""
    height, rows = gl.to_tensor(tiling.rows), tile.end_row - tile.first_row
    for halved in gl.static_range(1, staging.heights):
        height = gl.where(rows <= tiling.rows >> halved, tiling.rows >> halved, height)
    return height
