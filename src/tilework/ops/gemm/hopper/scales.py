"""Block scales. A step's sum of 128 columns, the left or the right, has one of b's, and one of a's a row.

A consumer that loads them itself waits for L2 in every step, which cost a gathered product a quarter of its
speed. So where it can, the producer copies them into the stage.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilework.ops.gemm.common.arguments import Blocks, Extent, Factors, Tile, Tiling
from tilework.ops.gemm.common.partitioner import locate, open_window
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.arguments import CONSUMER_ROWS, GROUP_WARPS, PROMOTED_COLUMNS, Ring, Staging
from tilework.tile.window import addresses_in

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_ROW_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [GROUP_WARPS.value, 1], [0, 1]))


@gluon.jit
def allocate(staging: Staging) -> tl.tuple:
    """The compiler drops those that are not used."""
    of_a = gl.allocate_shared_memory(gl.float32, [staging.stages, 2 * CONSUMER_ROWS, 1], _PLAIN)
    return of_a, gl.allocate_shared_memory(gl.float32, [staging.stages, 2, 1], _PLAIN)


@gluon.jit
def locate_for_producer(factors: Factors, extent: Extent, tile: Tile, tiling: Tiling) -> tl.tuple:
    sides = gl.arange(0, 2, gl.SliceLayout(1, _ROW_TO_A_THREAD))[:, None]
    of_a = _first_of_a(factors, extent, tile, tiling.rows, _ROW_TO_A_THREAD)
    return of_a, _first_of_b(factors, extent, tile, tiling, sides)


@gluon.jit
def copy(ring: Ring, stage: tl.tensor, factors: Factors, sources: tl.tuple, k: tl.tensor) -> None:
    if factors.a_blocks.depth > 0:
        step = _offset(factors.a_blocks, k, factors.a_blocks.column_stride)
        releases.pointer_load(ring.a_scales.index(stage), sources[0] + step)
    if factors.b_blocks.depth > 0:
        step = _offset(factors.b_blocks, k, factors.b_blocks.row_stride)
        releases.pointer_load(ring.b_scales.index(stage), sources[1] + step)


@gluon.jit
def read(ring: Ring, stage: tl.tensor, factors: Factors, staging: Staging, HALF: gl.constexpr) -> tl.tuple:
    """A stage's scales of this consumer's rows, of the left sum and of the right."""
    of_a, left, right = 1.0, 1.0, 1.0
    if factors.a_blocks.depth > 0:
        of_a = (
            ring.a_scales.index(stage)
            .slice(HALF * CONSUMER_ROWS, CONSUMER_ROWS)
            .load(staging.accumulator_layout)
        )
    if factors.b_blocks.depth > 0:
        left = ring.b_scales.index(stage).slice(0, 1).load(staging.accumulator_layout)
        right = ring.b_scales.index(stage).slice(1, 1).load(staging.accumulator_layout)
    return of_a, left, right


@gluon.jit
def locate_for_consumer(
    factors: Factors, extent: Extent, tile: Tile, tiling: Tiling, staging: Staging
) -> tl.tuple:
    of_a = _first_of_a(factors, extent, tile, CONSUMER_ROWS, staging.accumulator_layout)
    return of_a, _first_of_b(factors, extent, tile, tiling, 0), _first_of_b(factors, extent, tile, tiling, 1)


@gluon.jit
def load(factors: Factors, sources: tl.tuple, k: tl.tensor) -> tl.tuple:
    """What `read` gives, from global memory."""
    of_a, left, right = 1.0, 1.0, 1.0
    if factors.a_blocks.depth > 0:
        of_a = gl.load(sources[0] + _offset(factors.a_blocks, k, factors.a_blocks.column_stride)).to(
            gl.float32
        )
    if factors.b_blocks.depth > 0:
        step = _offset(factors.b_blocks, k, factors.b_blocks.row_stride)
        left, right = gl.load(sources[1] + step).to(gl.float32), gl.load(sources[2] + step).to(gl.float32)
    return of_a, left, right


@gluon.jit
def add_scaled(total: tl.tensor, partial: tl.tensor, scale: tl.tensor, factors: Factors) -> tl.tensor:
    if factors.a_blocks.depth + factors.b_blocks.depth == 0:
        return total + partial
    else:
        return gl.fma(partial, gl.broadcast(scale, partial)[0], total)


@gluon.jit
def _first_of_a(
    factors: Factors, extent: Extent, tile: Tile, ROWS: gl.constexpr, LAYOUT: gl.constexpr
) -> tl.tensor:
    """Past an edge, this and `_first_of_b` give some scale that exists, which saves the K loop its masks."""
    if factors.a_blocks.depth == 0:
        return 0
    else:
        rows = gl.minimum(gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), tile.end_row - tile.first_row - 1)
        nowhere = gl.zeros((1,), gl.int32, gl.SliceLayout(0, LAYOUT))
        return locate(factors.a_blocks, open_window(extent, tile, rows, nowhere), 0)


@gluon.jit
def _first_of_b(factors: Factors, extent: Extent, tile: Tile, tiling: Tiling, side: tl.tensor) -> tl.tensor:
    if factors.b_blocks.depth == 0:
        return 0
    else:
        column = tile.first_column * (2 if extent.pairing == "interleaved" else 1)
        column += side * (extent.columns if extent.pairing == "halves" else PROMOTED_COLUMNS)
        column = gl.minimum(column, tiling.columns // tiling.width * extent.columns - 1)
        return addresses_in(factors.b_blocks, tile.group, 0, column // factors.b_blocks.columns)


@gluon.jit
def _offset(blocks: Blocks, k: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return (tl.cast(k, gl.uint32) // blocks.depth).to(gl.int64) * stride
