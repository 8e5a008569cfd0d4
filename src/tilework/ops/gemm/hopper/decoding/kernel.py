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
from tilework.ops.gemm.hopper.decoding.arguments import TAIL, Ring, Staging, Table
from tilework.ops.gemm.hopper.pipeline import steps_of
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
def _next_tile(
    tile: Tile,
    index: tl.tensor,
    row_tiles: tl.tensor,
    factors: Factors,
    extent: Extent,
    tiling: Tiling,
    staging: Staging,
) -> Tile:
    column = tile.first_column + tiling.width
    if staging.in_runs and column < extent.columns:
        tile = Tile(
            tile.group, tile.first_row, tile.end_row, column, tile.split, tile.first_step, tile.end_step
        )
    else:
        tile = find_tile(index, row_tiles, factors, extent, tiling)
    return tile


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
        upcoming = _next_tile(tile, min(index + stride, end - 1), row_tiles, factors, extent, tiling, staging)
        if tile.first_row < tile.end_row:
            loads.load_tile(ring, taken, factors, extent, tile, entries, scales, b_map, tiling, staging)
            taken += steps_of(tile)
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
        upcoming = _next_tile(tile, min(index + stride, end - 1), row_tiles, factors, extent, tiling, staging)
        if tile.first_row < tile.end_row:
            rows = min(tile.end_row - tile.first_row, tiling.rows)
            after = taken + steps_of(tile)
            for place in gl.static_range(staging.heights):
                if staging.heights == 1 or (
                    _height(place + 1, tiling.rows, staging.heights) < rows
                    and rows <= _height(place, tiling.rows, staging.heights)
                ):
                    _compute(
                        ring,
                        taken,
                        after,
                        factors,
                        extent,
                        fusion,
                        partials,
                        tile,
                        tiling,
                        staging,
                        STORE,
                        CONSUMER * staging.units,
                        _height(place, tiling.rows, staging.heights),
                    )
            taken = after


@gluon.constexpr_function
def _height(place: int, tallest: int, count: int) -> int:
    """Of a tile's `count` heights, such as 144, 128 and 64. After the last comes 0."""
    return 0 if place == count else tallest if place == 0 else 1 << (tallest - 1).bit_length() - place


@gluon.jit
def _compute(
    ring: Ring,
    taken: tl.tensor,
    end: tl.tensor,
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    partials: Operand,
    tile: Tile,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    FIRST: gl.constexpr,
    HEIGHT: gl.constexpr,
) -> None:
    """The consumer's units of one tile, from unit FIRST."""
    blank: tl.tuple = (products.blank_accumulator(factors, min(HEIGHT, staging.rows)),)
    if staging.rows < HEIGHT:
        blank += (products.blank_accumulator(factors, TAIL),)
    if tiling.splits == 1:
        fetched = epilogue.fetch_vectors(blank[0], fusion, extent, tile, FIRST, staging.units)
    sums = products.multiply_tile(ring, taken, end, blank, factors, staging, FIRST)
    if tiling.splits > 1:
        split.store_partials(_of_units(sums, 0, staging), partials, tile, tiling, FIRST)
    elif len(blank) == 1:
        epilogue.finish_units(_of_units(sums, 0, staging), fetched, fusion, extent, tile, STORE, FIRST)
    else:
        tail = Tile(tile.group, tile.first_row + staging.rows, tile.end_row, tile.first_column, 0, 0, 0)
        of_tail = epilogue.fetch_vectors(blank[1], fusion, extent, tail, FIRST, staging.units)
        epilogue.finish_units(_of_units(sums, 0, staging), fetched, fusion, extent, tile, STORE, FIRST)
        epilogue.finish_units(_of_units(sums, 1, staging), of_tail, fusion, extent, tail, STORE, FIRST)


@gluon.jit
def _of_units(sums: tl.tuple, PIECE: gl.constexpr, staging: Staging) -> tl.tuple:
    """One accumulator of each unit, times the decoder's factor unless scales have brought that."""
    accumulators: tl.tuple = ()
    for unit in gl.static_range(staging.units):
        accumulators += (sums[unit][PIECE] * (1 if staging.scales_in_step else staging.factor),)
    return accumulators
