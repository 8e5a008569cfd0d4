"""The Hopper GEMM: a persistent, warp-specialised kernel.

Each block stays on its SM and takes tile after tile. A producer loads a and b into a ring of stages, and two
consumer warpgroups each multiply and store half of the tile's rows. They synchronise only by mbarriers.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilework.ops.gemm.common.arguments import Extent, Factors, Fusion, Tile, Tiling
from tilework.ops.gemm.common.fusion import slices_of_parts, unpair
from tilework.ops.gemm.common.partitioner import find_tile, move_window
from tilework.ops.gemm.hopper import outer, pipeline, schedule
from tilework.ops.gemm.hopper.arguments import CONSUMER_ROWS, GROUP_WARPS, Ring, Staging
from tilework.ops.gemm.hopper.epilogue import (
    fetch_slice,
    finish_slice,
    sink_slices,
    slice_window,
    warm_operands,
)
from tilework.ops.gemm.hopper.pipeline import steps_of
from tilework.tile.order import await_previous_kernel


@gluon.jit
def hopper_kernel(
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    a_map: tl.tensor_descriptor,
    b_map: tl.tensor_descriptor,
    extra_a_map: tl.tensor_descriptor,
    extra_b_map: tl.tensor_descriptor,
    out_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    ring = pipeline.make_ring(factors, staging)
    await_previous_kernel(OVERLAP)
    row_tiles = extent.row_tiles if extent.table is None else gl.load(extent.table.used)
    if gl.program_id(0) < row_tiles * tl.cdiv(extent.columns, tiling.width):
        gl.warp_specialize(
            [
                (_consume, (ring, row_tiles, factors, extent, fusion, out_map, tiling, staging, STORE, 0)),
                (_consume, (ring, row_tiles, factors, extent, fusion, out_map, tiling, staging, STORE, 1)),
                (
                    _produce,
                    (
                        ring,
                        row_tiles,
                        factors,
                        extent,
                        a_map,
                        b_map,
                        extra_a_map,
                        extra_b_map,
                        tiling,
                        staging,
                    ),
                ),
            ],
            [GROUP_WARPS, staging.producer_warps],
            [staging.consumer_registers, staging.producer_registers],
        )


@gluon.jit
def _produce(
    ring: Ring,
    row_tiles: tl.tensor,
    factors: Factors,
    extent: Extent,
    a_map: tl.tensor_descriptor,
    b_map: tl.tensor_descriptor,
    extra_a_map: tl.tensor_descriptor,
    extra_b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    taken = 0
    tiles = row_tiles * tl.cdiv(extent.columns, tiling.width)
    index = gl.program_id(0)
    upcoming = find_tile(index, row_tiles, factors, extent, tiling)
    while index < tiles:
        tile = upcoming  # looked up one tile ahead, to hide the latency of reading the table
        index = schedule.claim_next(index, tiles, ring, taken, extent, staging)
        upcoming = find_tile(min(index, tiles - 1), row_tiles, factors, extent, tiling)
        if not extent.has_ranges:
            pipeline.load_tile(ring, taken, factors, extent, tile, a_map, b_map, tiling, staging)
        else:
            outer.load_tile(ring, taken, factors, extent, tile, a_map, b_map, tiling, staging)
        taken += steps_of(tile)
        for step in gl.static_range(factors.extra_steps):
            place, k = taken - factors.extra_steps + step, step * tiling.depth
            pipeline.load_extra(ring, place, extent, tile, k, extra_a_map, extra_b_map, tiling, staging)


@gluon.jit
def _consume(
    ring: Ring,
    row_tiles: tl.tensor,
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    out_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    slots = gl.allocate_shared_memory(
        fusion.out.pointer.dtype.element_ty if fusion.narrowed is None else fusion.narrowed.value,
        [staging.out_slots, staging.out.rows, staging.out.columns],
        staging.out.layout,
    )
    taken = 0
    tiles = row_tiles * tl.cdiv(extent.columns, tiling.width)
    index = gl.program_id(0)
    upcoming = find_tile(index, row_tiles, factors, extent, tiling)
    while index < tiles:
        tile = _half_of(upcoming, HALF)
        index = schedule.learn_next(index, ring, taken, staging)
        upcoming = find_tile(min(index, tiles - 1), row_tiles, factors, extent, tiling)
        if tile.first_row < tile.end_row:
            _compute(ring, taken, factors, extent, fusion, tile, slots, out_map, tiling, staging, STORE, HALF)
        else:
            pipeline.skip_products(ring, taken, steps_of(tile), staging)
        taken += steps_of(tile)
    if out_map is not None:
        tma.store_wait(0)


@gluon.jit
def _compute(
    ring: Ring,
    taken: tl.tensor,
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    tile: Tile,
    slots: tl.tensor,
    out_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
    STORE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    # Sliced only to learn the layout that a slice of the real accumulator will have.
    blank = gl.zeros((CONSUMER_ROWS, tiling.columns), tiling.accumulator, staging.accumulator_layout)
    LAYOUT: gl.constexpr = slices_of_parts(unpair(blank, extent), tiling)[0][0].type.layout
    # The first slice's indices: `own` in wgmma's layout, and `wide` with 16 consecutive bytes a thread.
    own = slice_window(extent, tile, tiling, LAYOUT)
    wide = slice_window(extent, tile, tiling, staging.store_layout)
    if not fusion.has_sink:
        warm_operands(fusion, extent, tile, tiling, staging)

    # Operands are fetched a slice ahead. The first slice's arrive during the products, where registers allow.
    if not staging.promotes:
        accumulator = pipeline.start_products(ring, taken, steps_of(tile), tiling, staging, HALF)
        upcoming = fetch_slice(fusion, extent, own, wide, 0, staging)
        if fusion.has_sink:  # its operands are so large that L2 would lose them during the products
            warm_operands(fusion, extent, tile, tiling, staging)
        accumulator = pipeline.finish_products(ring, accumulator, taken, steps_of(tile), staging)
    elif staging.fetches_early:
        upcoming = fetch_slice(fusion, extent, own, wide, 0, staging)
        accumulator = pipeline.promoted_products(ring, taken, factors, extent, tile, tiling, staging, HALF)
    else:
        accumulator = pipeline.promoted_products(ring, taken, factors, extent, tile, tiling, staging, HALF)
        upcoming = fetch_slice(fusion, extent, own, wide, 0, staging)

    slices = slices_of_parts(unpair(accumulator, extent), tiling)
    if fusion.has_sink:
        sink_slices(fusion, extent, wide, slices, upcoming, slots, tiling, staging)
    else:
        for place in gl.static_range(len(slices)):
            right = place * tiling.slice_width
            fetched = upcoming
            if place + 1 < len(slices):
                upcoming = fetch_slice(fusion, extent, own, wide, right + tiling.slice_width, staging)
            own_slice, wide_slice = move_window(own, extent, right), move_window(wide, extent, right)
            result = finish_slice(fusion, own_slice, wide_slice, slices[place], fetched, staging)
            column, slot = tile.first_column + right, slots.index(place % staging.out_slots)
            STORE(result, fusion, tile, own_slice, wide_slice, column, slot, out_map, staging)


@gluon.jit
def _half_of(tile: Tile, HALF: gl.constexpr) -> Tile:
    first_row = tile.first_row + HALF * CONSUMER_ROWS
    return Tile(
        tile.group, first_row, tile.end_row, tile.first_column, tile.split, tile.first_step, tile.end_step
    )
