"""How a block moves a and b. Each pipeline returns the tile's accumulator, [rows, columns of b]."""

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Extent, Factors, Tile, Tiling, Window
from tilework.ops.gemm.common.partitioner import gathered, range_of, routes_at
from tilework.ops.gemm.common.steps import (
    block_scales,
    decoded,
    decoded_pairs,
    load_a,
    load_b,
    scaled_dot,
    step_range,
)
from tilework.tile.window import addresses, addresses_in


@triton.jit
def pointer_pipeline(
    factors: Factors, extent: Extent, tile: Tile, window: Window, b_map: None, tiling: Tiling
) -> tl.tensor:
    """Takes any strides on any GPU. Triton turns the loads into a ring of cp.async stages."""
    accumulator = tl.zeros((tiling.rows, tiling.columns), tiling.accumulator)
    for step in range(tile.first_step, tile.end_step):
        a = load_a(factors, window, step, tiling)
        b = load_b(factors, extent, tile, step, tiling)
        scales = block_scales(factors, extent, tile, window, step, tiling)
        accumulator = scaled_dot(a, b, accumulator, factors, scales)
    return accumulator


@triton.jit
def swapped_pipeline(
    factors: Factors, extent: Extent, tile: Tile, window: Window, b_map: None, tiling: Tiling
) -> tl.tensor:
    """Computes the transpose. wgmma needs 64 rows but only 8 columns, so a few rows of a do better as its
    columns."""
    accumulator = tl.zeros((tiling.columns, tiling.rows), tiling.accumulator)
    for step in range(tile.first_step, tile.end_step):
        b = load_b(factors, extent, tile, step, tiling)
        a = load_a(factors, window, step, tiling)
        scales = block_scales(factors, extent, tile, window, step, tiling)
        accumulator = scaled_dot(b.T, a.T, accumulator, factors, scales.T)
    return accumulator.T


@triton.jit
def tma_pipeline(
    factors: Factors, extent: Extent, tile: Tile, window: Window, b_map: tl.tensor_descriptor, tiling: Tiling
) -> tl.tensor:
    """TMA fetches b, as [groups, halves, columns, K]. Rows of a can still be gathered."""
    first_column = tile.first_column * (2 if extent.pairing == "interleaved" else 1)
    accumulator = tl.zeros((tiling.rows, tiling.columns), tiling.accumulator)
    for step in range(tile.first_step, tile.end_step):
        a = load_a(factors, window, step, tiling)
        start = step_range(factors, step, tiling)[0] // (4 if factors.planes == 3 else factors.codes_in_byte)
        b = _fetched(b_map, tile, first_column, start, tiling)
        scales = block_scales(factors, extent, tile, window, step, tiling)
        if factors.codes_in_byte == 2:
            b = decoded_pairs(factors, extent, tile, step, tiling, b)
        elif factors.planes == 3:  # a last step may run into the next plane, where a is zero
            start += factors.b_length
            second = _fetched(b_map, tile, first_column, start, tiling)
            third = _fetched(b_map, tile, first_column, start + factors.b_length, tiling)
            b = decoded(factors, (b, second, third)).T
        else:
            b = decoded(factors, b.T)
        accumulator = scaled_dot(a, b, accumulator, factors, scales)
    return accumulator


@triton.jit
def _fetched(
    b_map: tl.tensor_descriptor, tile: Tile, first_column: tl.tensor, start: tl.tensor, tiling: Tiling
) -> tl.tensor:
    box = b_map.load([tile.group, 0, first_column, start])
    return box.reshape(tiling.columns, box.shape[3])


@triton.jit
def outer_pipeline(
    factors: Factors, extent: Extent, tile: Tile, window: Window, b_map: None, tiling: Tiling
) -> tl.tensor:
    """wgrad: a group's share of K starts anywhere, and each step gathers its rows of a and b."""
    first, end = range_of(extent.ranges, tile.group)
    of_a = window.rows - tile.group * extent.rows
    accumulator = tl.zeros((tiling.rows, tiling.columns), tiling.accumulator)
    for start in range(first, end, tiling.depth):
        ks = start + tl.arange(0, tiling.depth)
        routes, exists = routes_at(extent.ranges, ks, end), ks < end
        in_a, in_b = (
            gathered(ks, routes, extent.ranges.a_gather),
            gathered(ks, routes, extent.ranges.b_gather),
        )
        a = tl.load(addresses(factors.a, of_a, in_a[None, :]), window.live_rows & exists[None, :], other=0.0)
        live = exists[:, None] & window.live_columns
        b = tl.load(addresses(factors.b, in_b[:, None], window.columns), live, other=0.0)
        accumulator = tl.dot(a, b, accumulator, input_precision="ieee")
    return accumulator


@triton.jit
def merge_pipeline(
    factors: Factors, extent: Extent, tile: Tile, window: Window, b_map: None, tiling: Tiling
) -> tl.tensor:
    """The second launch of split-K: `a` holds `factors.depth` partial sums, which are added in order."""
    columns = tile.first_column // tiling.width * tiling.columns + tl.arange(0, tiling.columns)[None, :]
    accumulator = tl.zeros((tiling.rows, tiling.columns), tiling.accumulator)
    for split in tl.range(factors.depth, loop_unroll_factor=4):
        accumulator += tl.load(
            addresses_in(factors.a, split, window.rows, columns), window.live_rows, other=0
        )
    return accumulator
