"""Which tile a block works on, and where that tile lies in each operand."""

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Extent, Factors, Operand, Tile, Tiling, Window
from tilework.ops.gemm.product import Ranges
from tilework.tile.table import read_tile
from tilework.tile.window import addresses_in


@triton.jit
def find_tile(
    index: tl.tensor, row_tiles: tl.tensor, factors: Factors, extent: Extent, tiling: Tiling
) -> Tile:
    """Tiles go down a band of rows before they go across, so that blocks running together share L2."""
    split = index % tiling.splits
    index //= tiling.splits
    band_tiles = tiling.band * tl.cdiv(extent.columns, tiling.width)
    band_start = index // band_tiles * tiling.band
    band_height = 1 if tiling.band == 1 else tl.minimum(row_tiles - band_start, tiling.band)
    row_tile = band_start + index % band_tiles % band_height
    column_tile = index % band_tiles // band_height

    if extent.row_groups is not None:
        named = tl.load(extent.row_groups + row_tile)
        exists = (named >= 0) & (named < extent.groups)
        group, first_row, end_row = tl.where(exists, named, 0).to(tl.int32), row_tile, row_tile + exists
    elif extent.has_ranges:
        in_group = tl.cdiv(extent.rows, tiling.rows)
        group = row_tile // in_group
        first_row = group * extent.rows + row_tile % in_group * tiling.rows
        end_row = (group + 1) * extent.rows
    elif extent.table is None:
        group, first_row, end_row = 0, row_tile * tiling.rows, extent.rows
    else:
        group, first_row, end_row = read_tile(extent.table, row_tile)
        end_row = tl.where(row_tile < tl.load(extent.table.used), end_row, first_row)

    if factors.ragged_block == 0:
        steps = tl.cdiv(factors.depth, tiling.depth)
    else:
        steps = tl.cdiv(factors.depth, factors.ragged_block) * tl.cdiv(factors.ragged_block, tiling.depth)
    first_step, end_step = 0, steps
    if factors.extra_steps > 0:
        end_step += factors.extra_steps
    if extent.has_ranges:
        first, end = range_of(extent.ranges, group)
        end_step = tl.cdiv(end - first, tiling.depth)
    elif tiling.splits > 1:
        first_step, end_step = split * steps // tiling.splits, (split + 1) * steps // tiling.splits
    return Tile(group, first_row, end_row, column_tile * tiling.width, split, first_step, end_step)


@triton.jit
def range_of(ranges: Ranges, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a group's share of K starts and ends."""
    return tl.load(ranges.ends + group - 1, group > 0, other=0), tl.load(ranges.ends + group)


@triton.jit
def routes_at(ranges: Ranges, ks: tl.tensor, end: tl.tensor) -> tl.tensor:
    return ks if ranges.routes is None else tl.load(ranges.routes + ks, ks < end, other=0)


@triton.jit
def gathered(ks: tl.tensor, routes: tl.tensor, GATHER: tl.constexpr) -> tl.tensor:
    return ks if GATHER is None else routes // GATHER


@triton.jit
def open_window(extent: Extent, tile: Tile, rows: tl.tensor, columns: tl.tensor) -> Window:
    """`rows` and `columns` count from the tile's corner."""
    rows = tile.first_row + rows[:, None]
    columns = tile.first_column + columns[None, :]
    live_rows = rows < tile.end_row
    routes = rows if extent.routes is None else tl.load(extent.routes + rows, live_rows, other=0)
    return Window(tile.group, rows, routes, live_rows, columns, columns < extent.columns)


@triton.jit
def move_window(window: Window, extent: Extent, right: tl.tensor) -> Window:
    columns = window.columns + right
    live_columns = columns < extent.columns
    return Window(window.group, window.rows, window.routes, window.live_rows, columns, live_columns)


@triton.jit
def locate(operand: Operand, window: Window, columns: tl.tensor) -> tl.tensor:
    """The addresses of `columns` in the window's rows."""
    rows = window.rows if operand.gather is None else window.routes // operand.gather
    pointers = addresses_in(operand, window.group, rows, columns)
    if operand.offset is not None:
        pointers += operand.offset
    return pointers


@triton.jit
def b_columns(extent: Extent, tile: Tile, tiling: Tiling) -> tuple[tl.tensor, tl.tensor]:
    """The tile's columns of b and which of them exist. One tile holds both columns of each gated pair."""
    place = tl.arange(0, tiling.columns)
    if extent.pairing == "halves":
        of_out = tile.first_column + place % tiling.width
        return of_out + place // tiling.width * extent.columns, of_out < extent.columns
    else:
        parts: tl.constexpr = tiling.columns // tiling.width
        columns = tile.first_column * parts + place
        return columns, columns < extent.columns * parts
