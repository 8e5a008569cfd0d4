"""A consumer's K loop: it decodes one chunk of K into registers while wgmma multiplies the one before."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilework.ops.gemm.common.arguments import Factors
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
    end: tl.tensor,
    blank: tl.tuple,
    factors: Factors,
    staging: Staging,
    FIRST: gl.constexpr,
) -> tl.tuple:
    """The sums of the consumer's units, from unit FIRST, over the steps from `taken` to `end`.

    Like `blank`, each is a tuple of accumulators [columns of b, rows of a]: the tile's, then any tail's.
    """
    taken, first, second = _multiply_steps(ring, taken, end, blank, blank, factors, staging, FIRST, False)
    if staging.careful is not None:  # a loop of its own, since a branch in every chunk cost a tenth
        _, first, second = _multiply_steps(ring, taken, end, first, second, factors, staging, FIRST, True)
    return (first,) if staging.units == 1 else (first, second)


@gluon.jit
def _multiply_steps(
    ring: Ring,
    taken: tl.tensor,
    end: tl.tensor,
    current: tl.tuple,
    other: tl.tuple,
    factors: Factors,
    staging: Staging,
    FIRST: gl.constexpr,
    CAREFUL: gl.constexpr,
) -> tl.tuple:
    """Go on to `end`, or to a step that needs the careful decoder. Return that step and both units' sums.

    With `staging.summed`, wgmma sums each block of K apart, and that sum is scaled as it is added. No wgmma
    stays in flight from one step into the next: if any register spilled, ptxas would then serialise them all.
    """
    turns: gl.constexpr = staging.units * staging.chunks
    in_sum: gl.constexpr = staging.summed // staging.chunk
    AHEAD: gl.constexpr = staging.looks_ahead and not CAREFUL
    SUMS: gl.constexpr = current[0].type.layout
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4 // ring.a.dtype.itemsize)
    ks = gl.arange(0, staging.chunk, gl.SliceLayout(0, OPERAND))[None, :]
    ks += gl.zeros((UNIT, 1), gl.int32, OPERAND)
    stage, goes_on = _await_step(ring, taken, end, staging, CAREFUL)
    if AHEAD:
        first = _first_chunk(ring, stage, ks, factors, staging, FIRST, CAREFUL)
    while goes_on:
        if not AHEAD:
            first = _first_chunk(ring, stage, ks, factors, staging, FIRST, CAREFUL)
        held, weights = stage, fragments.unpacked(first)
        taken += 1
        for turn in gl.static_range(1, turns + 1):
            if turn < turns:
                loaded = fragments.load(ring, held, ks, factors, staging, FIRST * staging.chunks + turn)
            chunk = held * staging.chunks + (turn - 1) % staging.chunks
            if in_sum == 0:
                current = _multiply(weights, ring, chunk, current, True)
            elif (turn - 1) % in_sum == 0:
                partial = _multiply(weights, ring, chunk, (gl.zeros_like(current[0]),), False)
            else:
                partial = _multiply(weights, ring, chunk, partial, True)

            if turn < turns:
                weights = fragments.decode(loaded, ks, factors, staging, CAREFUL)
            elif AHEAD:
                stage, goes_on = _await_step(ring, taken, end, staging, CAREFUL)
                first = _first_chunk(ring, stage, ks, factors, staging, FIRST, CAREFUL)

            if in_sum and turn % in_sum == 0:
                scales = _scales_of_sum(ring, held, (FIRST * staging.chunks + turn) // in_sum - 1).load(SUMS)
                current = (current[0] + _await_sums(partial, 0)[0] * scales,)
            if staging.units == 2 and turn % staging.chunks == 0:
                current, other = other, current
        if in_sum == 0:
            current = _await_sums(current, 0)
            if staging.units == 2:
                other = _await_sums(other, 0)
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
    staging: Staging,
    FIRST: gl.constexpr,
    CAREFUL: gl.constexpr,
) -> tl.tensor:
    loaded = fragments.load(ring, stage, ks, factors, staging, FIRST * staging.chunks)
    weights = fragments.decode(loaded, ks, factors, staging, CAREFUL)
    fence_async_shared()  # before wgmma reads what cp.async wrote, as in `hopper/pipeline.py`
    return fragments.packed(weights)


@gluon.jit
def _multiply(
    weights: tl.tensor, ring: Ring, chunk: tl.tensor, sums: tl.tuple, ADDS: gl.constexpr
) -> tl.tuple:
    """On return only the chunk before this one is done, which frees its registers for the next.

    The sums are still in flight, so each must be used just once: the compiler would copy it for a second use.
    """
    in_flight: tl.tuple = ()
    if len(sums) == 2:
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums[1].type.layout, weights.type.layout.k_width)
        same, tail = gl.convert_layout(weights, OPERAND, assert_trivial=True), ring.tail.index(chunk)
        in_flight = (hopper.warpgroup_mma(same, tail.permute((1, 0)), sums[1], is_async=True),)
    a = ring.a.index(chunk)
    if sums[0].shape[1] < a.shape[0]:
        a = a.slice(0, sums[0].shape[1])
    main = (hopper.warpgroup_mma(weights, a.permute((1, 0)), sums[0], use_acc=ADDS, is_async=True),)
    return _await_sums(main + in_flight, len(sums))


@gluon.jit
def _await_sums(sums: tl.tuple, PENDING: gl.constexpr) -> tl.tuple:
    if len(sums) == 1:
        return (hopper.warpgroup_mma_wait(PENDING, deps=sums),)
    else:
        return hopper.warpgroup_mma_wait(PENDING, deps=sums)


@gluon.jit
def _scales_of_sum(ring: Ring, stage: tl.tensor, SUM: gl.constexpr) -> tl.tensor:
    """SUM counts through the step, one unit after another."""
    in_step: gl.constexpr = ring.scales.shape[2]
    return fragments.part(ring.scales.index(stage), SUM // in_step, SUM % in_step, 1)
