"""The ring of stages between the producer and the consumers.

Each side counts in `taken` its steps of K, over all of its tiles. Step n uses stage n % stages, and the
parity of n // stages tells one phase of an mbarrier from the next.

`taken` must be used for more than a loop's bounds. Otherwise Triton 3.6 drops it from the loop over tiles,
and the kernel hangs on a block's second tile.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from tilework.ops.gemm.common.arguments import Extent, Factors, Tile, Tiling, Window
from tilework.ops.gemm.common.partitioner import locate, open_window
from tilework.ops.gemm.hopper import releases, scales
from tilework.ops.gemm.hopper.arguments import CONSUMER_ROWS, GROUP_THREADS, PROMOTED_COLUMNS, Ring, Staging


@gluon.jit
def make_ring(factors: Factors, staging: Staging) -> Ring:
    dtype: gl.constexpr = factors.b.pointer.dtype.element_ty
    stages: gl.constexpr = staging.stages
    a = gl.allocate_shared_memory(dtype, [2 * stages, staging.a.rows, staging.a.columns], staging.a.layout)
    b = gl.allocate_shared_memory(dtype, [stages, staging.b.rows, staging.b.columns], staging.b.layout)
    a_scales, b_scales = scales.allocate(staging)
    next_tile = gl.allocate_shared_memory(gl.int32, [stages, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ready = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        # One thread arrives with TMA's expected bytes. With cp.async, each producer thread arrives too.
        mbarrier.init(
            ready.index(stage), count=1 + GROUP_THREADS if staging.gathers or staging.copies_scales else 1
        )
        mbarrier.init(free.index(stage), count=2)
    fence_async_shared()
    return Ring(a, b, a_scales, b_scales, next_tile, ready, free)


@gluon.jit
def steps_of(tile: Tile) -> tl.tensor:
    return tile.end_step - tile.first_step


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
    """The producer's K loop for one tile: wait for a free stage, then start its loads."""
    if factors.a.gather is not None:
        rows = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, staging.gather_layout))
        ks = gl.arange(0, tiling.depth, gl.SliceLayout(0, staging.gather_layout))
        windows = (open_window(extent, tile, rows, ks), open_window(extent, tile, rows + CONSUMER_ROWS, ks))
    if staging.copies_scales:
        sources = scales.locate_for_producer(factors, extent, tile, tiling)
    copied: gl.constexpr = (tiling.columns + (tiling.rows if factors.a.gather is None else 0)) * tiling.depth

    for step in range(steps_of(tile) - factors.extra_steps):
        stage = (taken + step) % staging.stages
        ready = ring.ready.index(stage)
        mbarrier.wait(ring.free.index(stage), (taken + step) // staging.stages & 1 ^ 1)
        mbarrier.expect(ready, copied * (b_map.dtype.primitive_bitwidth // 8))
        k = (tile.first_step + step) * tiling.depth
        load_b(ring, stage, extent, tile, k, b_map, tiling, staging)
        for half in gl.static_range(2):
            target = ring.a.index(2 * stage + half)
            row = tile.first_row + half * CONSUMER_ROWS
            if factors.a.gather is not None:
                _gather_a(target, factors, windows[half], ks[None, :], k)
            elif staging.a.transposed:
                releases.tma_load(a_map, [k, row], ready, target)
            else:
                releases.tma_load(a_map, [row, k], ready, target)
        if staging.copies_scales:
            scales.copy(ring, stage, factors, sources, k)
        if staging.gathers or staging.copies_scales:
            async_copy.mbarrier_arrive(ready, increment_count=False)


@gluon.jit
def load_extra(
    ring: Ring,
    step: tl.tensor,
    extent: Extent,
    tile: Tile,
    k: tl.tensor,
    a_map: tl.tensor_descriptor,
    b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    """A step of the product's extension. TMA fills it up with zeros."""
    stage = step % staging.stages
    ready = ring.ready.index(stage)
    mbarrier.wait(ring.free.index(stage), step // staging.stages & 1 ^ 1)
    mbarrier.expect(
        ready, (tiling.rows + tiling.columns) * tiling.depth * (b_map.dtype.primitive_bitwidth // 8)
    )
    load_b(ring, stage, extent, tile, k, b_map, tiling, staging)
    for half in gl.static_range(2):
        corner = tile.first_row + half * CONSUMER_ROWS, k
        releases.tma_load(a_map, corner, ready, ring.a.index(2 * stage + half))
    if staging.gathers:
        async_copy.mbarrier_arrive(ready, increment_count=False)


@gluon.jit
def _gather_a(target: tl.tensor, factors: Factors, window: Window, ks: tl.tensor, first: tl.tensor) -> None:
    """Hopper's TMA cannot gather rows, so the producer's threads do, with cp.async."""
    live = window.live_rows
    if not factors.whole_steps:
        live &= ks < factors.depth - first
    releases.pointer_load(target, locate(factors.a, window, ks) + first, live)


@gluon.jit
def load_b(
    ring: Ring,
    stage: tl.tensor,
    extent: Extent,
    tile: Tile,
    k: tl.tensor,
    b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    """Load b as two TMA boxes, since a gated product's gate and up columns may lie far apart."""
    halves = releases.reinterpret(
        ring.b, b_map.dtype, [2 * staging.stages, 1, b_map.block_shape[1], b_map.block_shape[2]], b_map.layout
    )
    left = tile.first_column * (2 if extent.pairing == "interleaved" else 1)
    apart = extent.columns if extent.pairing == "halves" else tiling.columns // 2
    group = 0 if extent.has_ranges else tile.group
    for half in gl.static_range(2):
        column = left + half * apart
        corner = (group, column, k) if staging.b.transposed else (group, k, column)
        releases.tma_load(b_map, corner, ring.ready.index(stage), halves.index(2 * stage + half))


@gluon.jit
def start_products(
    ring: Ring, taken: tl.tensor, steps: tl.tensor, tiling: Tiling, staging: Staging, HALF: gl.constexpr
) -> tl.tensor:
    """A consumer's K loop for one tile. The last wgmma is still in flight; `finish_products` awaits it."""
    accumulator = gl.zeros((CONSUMER_ROWS, tiling.columns), tiling.accumulator, staging.accumulator_layout)
    for step in range(taken, taken + steps):
        a, b = _await_stage(ring, step, staging, HALF)
        left = a.permute((1, 0)) if staging.a.transposed else a
        right = b.permute((1, 0)) if staging.b.transposed else b
        in_flight = hopper.warpgroup_mma(left, right, accumulator, is_async=True)
        # One wgmma stays in flight to keep the tensor cores busy, so only the previous stage is free.
        accumulator = hopper.warpgroup_mma_wait(1, deps=(in_flight,))
        _release(ring, step + staging.stages - 1, step > taken, staging)
    return accumulator


@gluon.jit
def finish_products(
    ring: Ring, accumulator: tl.tensor, taken: tl.tensor, steps: tl.tensor, staging: Staging
) -> tl.tensor:
    accumulator = hopper.warpgroup_mma_wait(0, deps=(accumulator,))
    _release(ring, taken + steps + staging.stages - 1, steps > 0, staging)
    return accumulator


@gluon.jit
def promoted_products(
    ring: Ring,
    taken: tl.tensor,
    factors: Factors,
    extent: Extent,
    tile: Tile,
    tiling: Tiling,
    staging: Staging,
    HALF: gl.constexpr,
) -> tl.tensor:
    """A consumer's fp8 K loop. It adds each step's sum to fp32 registers, times any block scales, while the
    other consumer runs wgmma.

    Promoting less often was no faster, since several stages then stay in use until both halves are done.
    """
    blank = gl.zeros((CONSUMER_ROWS, PROMOTED_COLUMNS), gl.float32, staging.accumulator_layout)
    left, right = blank, blank
    if not staging.copies_scales:
        sources = scales.locate_for_consumer(factors, extent, tile, tiling, staging)
    for step in range(steps_of(tile)):
        a, b = _await_stage(ring, taken + step, staging, HALF)
        if staging.copies_scales:
            of_a, of_left, of_right = scales.read(
                ring, (taken + step) % staging.stages, factors, staging, HALF
            )
        else:
            of_a, of_left, of_right = scales.load(factors, sources, step * tiling.depth)
        if tiling.columns > PROMOTED_COLUMNS:
            partial = _partial_sum(a, b.slice(PROMOTED_COLUMNS, PROMOTED_COLUMNS), blank)
            right = scales.add_scaled(right, partial, of_a * of_right, factors)
        partial = _partial_sum(a, b.slice(0, PROMOTED_COLUMNS), blank)
        _release(ring, taken + step, True, staging)
        left = scales.add_scaled(left, partial, of_a * of_left, factors)
    if tiling.columns > PROMOTED_COLUMNS:
        both = gl.join(left, right).permute(0, 2, 1).reshape(CONSUMER_ROWS, tiling.columns)
        return gl.convert_layout(both, staging.accumulator_layout, assert_trivial=True)
    else:
        return left


@gluon.jit
def _partial_sum(a: tl.tensor, b: tl.tensor, blank: tl.tensor) -> tl.tensor:
    """`b` is [N, K], as wgmma needs it in 8 bits."""
    in_flight = hopper.warpgroup_mma(a, b.permute((1, 0)), blank, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=(in_flight,))


@gluon.jit
def _await_stage(
    ring: Ring, step: tl.tensor, staging: Staging, HALF: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Wait until a stage is loaded. Return this consumer's rows of a, and b, in shared memory."""
    stage = step % staging.stages
    mbarrier.wait(ring.ready.index(stage), step // staging.stages & 1)
    if staging.gathers:
        # cp.async writes through the generic proxy and wgmma reads through the async one, so the PTX manual
        # ("Async Proxy") asks for a fence. The producer cannot issue it, since it never waits for its copies.
        fence_async_shared()
    return ring.a.index(2 * stage + HALF), ring.b.index(stage)


@gluon.jit
def skip_products(ring: Ring, taken: tl.tensor, steps: tl.tensor, staging: Staging) -> None:
    """For a consumer whose rows lie past the group's end: free each stage without running wgmma."""
    for step in range(taken, taken + steps):
        mbarrier.wait(ring.ready.index(step % staging.stages), step // staging.stages & 1)
        _release(ring, step, True, staging)


@gluon.jit
def _release(ring: Ring, step: tl.tensor, happened: tl.tensor, staging: Staging) -> None:
    releases.barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.free.index(step % staging.stages), pred=happened)
