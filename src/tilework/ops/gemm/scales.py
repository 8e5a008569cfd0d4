"""Scales of blocks of a and b. They apply to each step's sum, where other scales wait for the epilogue."""

import triton
import triton.language as tl

from tilework.ops.gemm.arguments import Blocks, Extent, Factors, Tile, Tiling, Window
from tilework.ops.gemm.partitioner import b_columns, locate
from tilework.tile.window import addresses_in


@triton.jit
def block_scales(
    factors: Factors, extent: Extent, tile: Tile, window: Window, step: tl.tensor, tiling: Tiling
) -> tl.tensor:
    """They broadcast against the accumulator. A step never crosses from one block to the next."""
    return _of_a(factors, window, step, tiling) * _of_b(factors, extent, tile, step, tiling)


@triton.jit
def _of_a(factors: Factors, window: Window, step: tl.tensor, tiling: Tiling) -> tl.tensor:
    """[rows, 1]"""
    if factors.a_blocks.depth == 0:
        return tl.full((1, 1), 1.0, tl.float32)
    else:
        block = step * tiling.depth // factors.a_blocks.depth
        return tl.load(locate(factors.a_blocks, window, block), window.live_rows, other=0.0).to(tl.float32)


@triton.jit
def _of_b(factors: Factors, extent: Extent, tile: Tile, step: tl.tensor, tiling: Tiling) -> tl.tensor:
    """[1, columns], or [1, 1] if one serves the whole tile."""
    if factors.b_blocks.depth == 0:
        return tl.full((1, 1), 1.0, tl.float32)
    else:
        first = addresses_in(factors.b_blocks, tile.group, step * tiling.depth // factors.b_blocks.depth, 0)
        if not factors.b_blocks.covers_tile:
            columns, live = b_columns(extent, tile, tiling)
            scales = tl.load(first + _offset(factors.b_blocks, columns), live, other=0.0)
            return scales.to(tl.float32)[None, :]
        elif extent.pairing == "halves":
            gate = tl.load(first + _offset(factors.b_blocks, tile.first_column))
            up = tl.load(first + _offset(factors.b_blocks, tile.first_column + extent.columns))
            return tl.where(tl.arange(0, tiling.columns)[None, :] < tiling.width, gate, up).to(tl.float32)
        else:
            scale = tl.load(
                first + _offset(factors.b_blocks, tile.first_column * (tiling.columns // tiling.width))
            )
            return tl.full((1, 1), scale, tl.float32)


@triton.jit
def _offset(blocks: Blocks, columns: tl.tensor) -> tl.tensor:
    return (columns // blocks.columns).to(tl.int64) * blocks.column_stride
