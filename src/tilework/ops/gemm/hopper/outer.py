"""The producer of a wgrad, in which each step of K is 64 rows of both factors.

Hopper's TMA can neither gather rows nor stop at a group's end, where it would bring the next group's rows,
NaNs included. So it loads only the whole steps of a factor that lies in order. cp.async does the rest, and
fills with zeros.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from tilework.ops.gemm.common.arguments import Extent, Factors, Tile, Tiling
from tilework.ops.gemm.common.partitioner import gathered, range_of, routes_at
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.arguments import CONSUMER_ROWS, Ring, Staging
from tilework.ops.gemm.hopper.pipeline import load_b, steps_of
from tilework.tile.window import addresses


@gluon.jit
def load_tile(
    ring: Ring,
    taken: tl.tensor,
    factors: Factors,
    extent: Extent,
    tile: Tile,
    a_map: tl.tensor_descriptor,
    b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    """A gathered factor has no map."""
    MAPPED: gl.constexpr = (0 if a_map is None else tiling.rows) + (0 if b_map is None else tiling.columns)
    first, end = range_of(extent.ranges, tile.group)
    first_row = tile.first_row - tile.group * extent.rows
    places = gl.arange(0, tiling.depth, gl.SliceLayout(1, staging.gather_layout))[:, None]
    upcoming = routes_at(extent.ranges, first + places, end)
    for step in range(steps_of(tile)):
        k, routes = first + step * tiling.depth, upcoming
        ks, stage = k + places, (taken + step) % staging.stages
        upcoming = routes_at(extent.ranges, ks + tiling.depth, end)  # a step ahead, to hide the latency
        ready = ring.ready.index(stage)
        mbarrier.wait(ring.free.index(stage), (taken + step) // staging.stages & 1 ^ 1)
        if MAPPED == 0:
            mbarrier.arrive(ready)
        elif k + tiling.depth <= end:
            mbarrier.expect(ready, MAPPED * tiling.depth * 2)
            if a_map is not None:
                for half in gl.static_range(2):
                    corner = k, first_row + half * CONSUMER_ROWS
                    releases.tma_load(a_map, corner, ready, ring.a.index(2 * stage + half))
            if b_map is not None:
                load_b(ring, stage, extent, tile, k, b_map, tiling, staging)
        else:
            mbarrier.arrive(ready)
            if a_map is not None:
                _copy_a(ring, stage, factors, extent, first_row, ks, ks < end)
            if b_map is not None:
                _copy_b(ring, stage, factors, extent, tile.first_column, ks, ks < end)
            fence_async_shared()  # or Triton puts one before every TMA load
        if a_map is None:
            sources = gathered(ks, routes, extent.ranges.a_gather)
            _copy_a(ring, stage, factors, extent, first_row, sources, ks < end)
        if b_map is None:
            sources = gathered(ks, routes, extent.ranges.b_gather)
            _copy_b(ring, stage, factors, extent, tile.first_column, sources, ks < end)
        async_copy.mbarrier_arrive(ready, increment_count=False)


@gluon.jit
def _copy_a(
    ring: Ring,
    stage: tl.tensor,
    factors: Factors,
    extent: Extent,
    first: tl.tensor,
    ks: tl.tensor,
    live: tl.tensor,
) -> None:
    for half in gl.static_range(2):
        rows = first + half * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(0, ks.type.layout))
        sources = addresses(factors.a, rows[None, :], ks)
        releases.pointer_load(ring.a.index(2 * stage + half), sources, live & (rows < extent.rows)[None, :])


@gluon.jit
def _copy_b(
    ring: Ring,
    stage: tl.tensor,
    factors: Factors,
    extent: Extent,
    first: tl.tensor,
    ks: tl.tensor,
    live: tl.tensor,
) -> None:
    columns = first + gl.arange(0, ring.b.shape[2], gl.SliceLayout(0, ks.type.layout))[None, :]
    sources = addresses(factors.b, ks, columns)
    releases.pointer_load(ring.b.index(stage), sources, live & (columns < extent.columns))
