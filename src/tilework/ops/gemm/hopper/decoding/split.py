"""Split-K: the decoding kernel stores partial sums, and this one adds them in order and finishes them."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilework.ops.gemm.common.arguments import Extent, Factors, Fusion, Operand, Tile, Tiling
from tilework.ops.gemm.common.partitioner import find_tile
from tilework.ops.gemm.hopper.decoding import epilogue, products
from tilework.ops.gemm.hopper.decoding.arguments import UNIT
from tilework.tile.order import await_previous_kernel
from tilework.tile.window import addresses_in


@gluon.jit
def store_partials(
    accumulators: tl.tuple, partials: Operand, tile: Tile, tiling: Tiling, FIRST: gl.constexpr
) -> None:
    for unit in gl.static_range(len(accumulators)):
        pointers, live = _addresses(accumulators[unit], partials, tile.split, tile, tiling)
        gl.store(pointers + (FIRST + unit) * UNIT, accumulators[unit], live)


@gluon.jit
def merge_kernel(
    partials: Operand,
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    tiling: Tiling,
    SPLITS: gl.constexpr,
    STORE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Each block takes one unit."""
    await_previous_kernel(OVERLAP)
    tile = find_tile(gl.program_id(0), extent.row_tiles, factors, extent, tiling)
    if tile.first_row < tile.end_row:
        total = products.blank_accumulator(factors, tiling.rows)
        fetched = epilogue.fetch_vectors(total, fusion, extent, tile, 0, 1)
        for split in gl.static_range(SPLITS):
            pointers, live = _addresses(total, partials, split, tile, tiling)
            total += gl.load(pointers, live)
        epilogue.finish_units((total,), fetched, fusion, extent, tile, STORE, 0)


@gluon.jit
def _addresses(like: tl.tensor, partials: Operand, split: tl.tensor, tile: Tile, tiling: Tiling) -> tl.tuple:
    """Of the tile's first unit. `partials` is [splits, rows, columns of b], in the order of b's stage."""
    columns = gl.arange(0, UNIT, gl.SliceLayout(1, like.type.layout))[:, None]
    rows = tile.first_row + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    columns += tile.first_column * (tiling.columns // tiling.width)
    return addresses_in(partials, split, rows, columns), rows < tile.end_row
