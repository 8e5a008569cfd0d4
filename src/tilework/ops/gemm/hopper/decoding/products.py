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
    """The accumulators of the consumer's units, from unit FIRST, each [columns of b, rows of a].

    With `staging.summed`, wgmma sums each block of K apart, and the sum is scaled as it is added. No wgmma
    stays in flight from one step into the next: if any register spilled, ptxas would then serialise them all.
    """
    chunks: gl.constexpr = tiling.depth // staging.chunk
    turns: gl.constexpr = staging.units * chunks
    in_sum: gl.constexpr = staging.summed // staging.chunk
    SUMS: gl.constexpr = blank.type.layout
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 4 // ring.a.dtype.itemsize)
    ks = gl.arange(0, staging.chunk, gl.SliceLayout(0, OPERAND))[None, :]
    ks += gl.zeros((UNIT, 1), gl.int32, OPERAND)
    current, other, partial = blank, blank, blank
    if staging.looks_ahead:
        stage, is_rare, first = _open_step(ring, taken, ks, factors, tiling, staging, FIRST)
    for step in range(taken, taken + steps):
        if not staging.looks_ahead:
            stage, is_rare, first = _open_step(ring, step, ks, factors, tiling, staging, FIRST)
        held, weights = stage, fragments.unpacked(first)
        for turn in gl.static_range(1, turns + 1):
            if turn < turns:
                loaded = fragments.load(ring, held, ks, factors, tiling, staging, FIRST * chunks + turn)
            a = ring.a.index(held * chunks + (turn - 1) % chunks)
            if blank.shape[1] < tiling.rows:
                a = a.slice(0, blank.shape[1])
            if in_sum:
                partial = _multiply(weights, a, partial, (turn - 1) % in_sum > 0)
            else:
                current = _multiply(weights, a, current, True)

            if turn < turns:
                weights = fragments.decode(loaded, is_rare, ks, factors, staging)
            elif staging.looks_ahead:  # the last step opens itself again, which is cheaper than a branch
                following = min(step + 1, taken + steps - 1)
                stage, is_rare, first = _open_step(ring, following, ks, factors, tiling, staging, FIRST)

            if in_sum and turn % in_sum == 0:
                scales = _scales_of_sum(ring, held, FIRST * chunks // in_sum + turn // in_sum - 1).load(SUMS)
                current += hopper.warpgroup_mma_wait(0, deps=(partial,)) * scales
            elif turn == turns:
                current = hopper.warpgroup_mma_wait(0, deps=(current,))
            if staging.units == 2 and turn % chunks == 0:
                current, other = other, current
        releases.barrier()  # one thread arrives for all four warps
        mbarrier.arrive(ring.free.index(held))
    if in_sum == 0 and staging.factor != 1:
        current, other = current * staging.factor, other * staging.factor
    return (current,) if staging.units == 1 else (current, other)


@gluon.jit
def _open_step(
    ring: Ring,
    taken: tl.tensor,
    ks: tl.tensor,
    factors: Factors,
    tiling: Tiling,
    staging: Staging,
    FIRST: gl.constexpr,
) -> tl.tuple:
    """Wait for a step's stage, and decode its first chunk."""
    stage, phase = stage_and_phase(taken, staging)
    mbarrier.wait(ring.ready.index(stage), phase)
    fence_async_shared()  # as in `hopper/pipeline.py`
    is_rare = fragments.is_rare(ring, stage, staging)
    loaded = fragments.load(ring, stage, ks, factors, tiling, staging, FIRST * tiling.depth // staging.chunk)
    return stage, is_rare, fragments.packed(fragments.decode(loaded, is_rare, ks, factors, staging))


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
