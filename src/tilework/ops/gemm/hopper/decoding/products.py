"""A consumer's K loop: it decodes one chunk of K into registers while wgmma multiplies the one before."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilework.ops.gemm.common.arguments import Factors, Tiling
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.decoding import fragments
from tilework.ops.gemm.hopper.decoding.arguments import UNIT, Ring, Staging
from tilework.ops.gemm.hopper.decoding.loads import stage_and_phase


@gluon.jit
def blank_accumulator(factors: Factors, HEIGHT: gl.constexpr) -> tl.tensor:
    K: gl.constexpr = 32 // factors.a.pointer.dtype.element_ty.itemsize
    return gl.zeros((UNIT, HEIGHT), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEIGHT, K]))


@gluon.jit
def multiply_tile(
    ring: Ring,
    taken: tl.tensor,
    steps: tl.tensor,
    blank: tl.tensor,
    factors: Factors,
    tiling: Tiling,
    staging: Staging,
    FIRST: gl.constexpr,
) -> tl.tuple:
    """The accumulators of the consumer's units, from unit FIRST, each [columns of b, rows of a]."""
    end = taken + steps
    taken, first, second = _multiply_steps(
        ring, taken, end, blank, blank, factors, tiling, staging, FIRST, False
    )
    if staging.careful is not None:  # a loop of its own, since a branch in every chunk cost a tenth
        _, first, second = _multiply_steps(
            ring, taken, end, first, second, factors, tiling, staging, FIRST, True
        )
    if staging.scales == 0 and staging.factor != 1:
        first, second = first * staging.factor, second * staging.factor
    return (first,) if staging.units == 1 else (first, second)


@gluon.jit
def _multiply_steps(
    ring: Ring,
    taken: tl.tensor,
    end: tl.tensor,
    current: tl.tensor,
    other: tl.tensor,
    factors: Factors,
    tiling: Tiling,
    staging: Staging,
    FIRST: gl.constexpr,
    CAREFUL: gl.constexpr,
) -> tl.tuple:
    """Go on to `end`, or to a step that needs the careful decoder. Return that step and the accumulators.

    With `staging.summed`, wgmma sums each block of K apart, and the sum is scaled as it is added. No wgmma
    stays in flight from one step into the next: if any register spilled, ptxas would then serialise them all.
    """
    chunks: gl.constexpr = tiling.depth // staging.chunk
    turns: gl.constexpr = staging.units * chunks
    in_sum: gl.constexpr = staging.summed // staging.chunk
    AHEAD: gl.constexpr = staging.looks_ahead and not CAREFUL
    SUMS: gl.constexpr = current.type.layout
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4 // ring.a.dtype.itemsize)
    ks = gl.arange(0, staging.chunk, gl.SliceLayout(0, OPERAND))[None, :]
    ks += gl.zeros((UNIT, 1), gl.int32, OPERAND)
    stage, goes_on = _await_step(ring, taken, end, staging, CAREFUL)
    if AHEAD:
        first = _first_chunk(ring, stage, ks, factors, tiling, staging, FIRST, CAREFUL)
    while goes_on:
        if not AHEAD:
            first = _first_chunk(ring, stage, ks, factors, tiling, staging, FIRST, CAREFUL)
        held, weights, partial = stage, fragments.unpacked(first), gl.zeros_like(current)
        taken += 1
        for turn in gl.static_range(1, turns + 1):
            if turn < turns:
                loaded = fragments.load(ring, held, ks, factors, tiling, staging, FIRST * chunks + turn)
            a = ring.a.index(held * chunks + (turn - 1) % chunks)
            if current.shape[1] < tiling.rows:
                a = a.slice(0, current.shape[1])
            if in_sum:
                partial = _multiply(weights, a, partial, (turn - 1) % in_sum > 0)
            else:
                current = _multiply(weights, a, current, True)

            if turn < turns:
                weights = fragments.decode(loaded, ks, factors, staging, CAREFUL)
            elif AHEAD:
                stage, goes_on = _await_step(ring, taken, end, staging, CAREFUL)
                first = _first_chunk(ring, stage, ks, factors, tiling, staging, FIRST, CAREFUL)

            if in_sum and turn % in_sum == 0:
                scales = _scales_of_sum(ring, held, FIRST * chunks // in_sum + turn // in_sum - 1).load(SUMS)
                current += hopper.warpgroup_mma_wait(0, deps=(partial,)) * scales
            elif turn == turns:
                current = hopper.warpgroup_mma_wait(0, deps=(current,))
            if staging.units == 2 and turn % chunks == 0:
                current, other = other, current
        releases.barrier()  # one thread arrives for all four warps
        mbarrier.arrive(ring.free.index(held))
        if not AHEAD:
            stage, goes_on = _await_step(ring, taken, end, staging, CAREFUL)
    return taken, current, other


@gluon.jit
def _await_step(
    ring: Ring, taken: tl.tensor, end: tl.tensor, staging: Staging, CAREFUL: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its stage, and whether this loop takes it. What is read from a step past the end is never used."""
    stage, phase = stage_and_phase(taken, staging)
    goes_on = taken < end
    mbarrier.wait(ring.ready.index(stage), phase, pred=goes_on)
    if staging.careful is not None and not CAREFUL:
        goes_on &= fragments.largest(ring, stage) <= staging.largest
    return stage, goes_on


@gluon.jit
def _first_chunk(
    ring: Ring,
    stage: tl.tensor,
    ks: tl.tensor,
    factors: Factors,
    tiling: Tiling,
    staging: Staging,
    FIRST: gl.constexpr,
    CAREFUL: gl.constexpr,
) -> tl.tensor:
    loaded = fragments.load(ring, stage, ks, factors, tiling, staging, FIRST * tiling.depth // staging.chunk)
    weights = fragments.decode(loaded, ks, factors, staging, CAREFUL)
    fence_async_shared()  # before wgmma reads what cp.async wrote, as in `hopper/pipeline.py`
    return fragments.packed(weights)


@gluon.jit
def _multiply(weights: tl.tensor, a: tl.tensor, total: tl.tensor, ADDS: gl.constexpr) -> tl.tensor:
    """On return only the wgmma before this one is done, which frees its registers for the next chunk."""
    in_flight = hopper.warpgroup_mma(weights, a.permute((1, 0)), total, use_acc=ADDS, is_async=True)
    return hopper.warpgroup_mma_wait(1, deps=(in_flight,))


@gluon.jit
def _scales_of_sum(ring: Ring, stage: tl.tensor, SUM: gl.constexpr) -> tl.tensor:
    """SUM counts through the step, one unit after another."""
    in_step: gl.constexpr = ring.scales.shape[2]
    return fragments.part(ring.scales.index(stage), SUM // in_step, SUM % in_step, 1)
