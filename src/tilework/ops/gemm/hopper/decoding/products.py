"""A consumer's K loop: it decodes one chunk of K into registers while wgmma multiplies the one before."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilework.ops.gemm.common.arguments import Factors, Tiling
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.decoding.arguments import UNIT, Ring, Staging


@gluon.jit
def blank_accumulator(ring: Ring, HEIGHT: gl.constexpr) -> tl.tensor:
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, HEIGHT, 32 // ring.a.dtype.itemsize]
    )
    return gl.zeros((UNIT, HEIGHT), gl.float32, LAYOUT)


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
    first, second = blank, blank
    for step in range(steps):
        stage = (taken + step) % staging.stages
        mbarrier.wait(ring.ready.index(stage), (taken + step) // staging.stages & 1)
        if factors.a.gather is not None:
            fence_async_shared()  # as in `hopper/pipeline.py`
        first = _multiply_step(ring, stage, first, blank, factors, tiling, staging, FIRST)
        if staging.units == 2:
            second = _multiply_step(ring, stage, second, blank, factors, tiling, staging, FIRST + 1)
        releases.barrier()  # one thread arrives for all four warps
        mbarrier.arrive(ring.free.index(stage))
    if staging.summed == 0 and staging.factor != 1:
        first, second = first * staging.factor, second * staging.factor
    return (first,) if staging.units == 1 else (first, second)


@gluon.jit
def _multiply_step(
    ring: Ring,
    stage: tl.tensor,
    accumulator: tl.tensor,
    blank: tl.tensor,
    factors: Factors,
    tiling: Tiling,
    staging: Staging,
    PLACE: gl.constexpr,
) -> tl.tensor:
    """One unit's share of a stage. With scales in the ring, wgmma sums each block of K apart."""
    chunks: gl.constexpr = tiling.depth // staging.chunk
    in_sum: gl.constexpr = (staging.summed or tiling.depth) // staging.chunk
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, blank.type.layout, 4 // ring.a.dtype.itemsize)
    total = blank if staging.summed else accumulator
    for chunk in gl.static_range(chunks):
        weights = _decoded(ring, stage, factors, tiling, staging, PLACE, chunk, OPERAND)
        if chunk > 0 and chunk % in_sum == 0:
            accumulator = _add_scaled(accumulator, total, ring, stage, PLACE, chunk // in_sum - 1)
            total = blank
        a = ring.a.index(stage * chunks + chunk)
        if blank.shape[1] < tiling.rows:
            a = a.slice(0, blank.shape[1])
        adds = staging.summed == 0 or chunk % in_sum > 0
        in_flight = hopper.warpgroup_mma(weights, a.permute((1, 0)), total, use_acc=adds, is_async=True)
        # The chunk before this one is done, which frees its registers for the next.
        total = hopper.warpgroup_mma_wait(1, deps=(in_flight,))
    if staging.summed:
        return _add_scaled(accumulator, total, ring, stage, PLACE, chunks // in_sum - 1)
    else:
        return hopper.warpgroup_mma_wait(0, deps=(total,))


@gluon.jit
def _add_scaled(
    accumulator: tl.tensor,
    total: tl.tensor,
    ring: Ring,
    stage: tl.tensor,
    PLACE: gl.constexpr,
    BLOCK: gl.constexpr,
) -> tl.tensor:
    scales = _part(ring.scales.index(stage), PLACE, BLOCK, 1).load(accumulator.type.layout)
    return accumulator + hopper.warpgroup_mma_wait(0, deps=(total,)) * scales


@gluon.jit
def _decoded(
    ring: Ring,
    stage: tl.tensor,
    factors: Factors,
    tiling: Tiling,
    staging: Staging,
    PLACE: gl.constexpr,
    CHUNK: gl.constexpr,
    OPERAND: gl.constexpr,
) -> tl.tensor:
    """A unit's weights [64, chunk], as wgmma takes them from registers."""
    dtype: gl.constexpr = ring.a.dtype
    chunks: gl.constexpr = tiling.depth // staging.chunk
    in_plane: gl.constexpr = staging.boxes // factors.planes
    in_box: gl.constexpr = chunks // in_plane
    box = stage * staging.boxes + CHUNK // in_box
    ks = gl.arange(0, staging.chunk, gl.SliceLayout(0, OPERAND))[None, :] + gl.zeros(
        (UNIT, 1), gl.int32, OPERAND
    )
    if factors.codes_in_byte == 2:
        # wgmma gives each of four neighbouring lanes two codes of every eight. All four load the whole words,
        # which shared memory broadcasts, and the decoder picks its byte. In 8 bits a lane gets four codes.
        WORD: gl.constexpr = gl.int32 if dtype.itemsize == 2 else gl.int16
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(ring.b.shape[2], WORD.primitive_bitwidth)
        all_words = releases.reinterpret(
            ring.b, WORD, [ring.b.shape[0], ring.b.shape[1], ring.b.shape[2] // WORD.itemsize], LAYOUT
        )
        count: gl.constexpr = staging.chunk // (2 * WORD.itemsize)
        words = _repeated(_part(all_words.index(box), PLACE, CHUNK % in_box * count, count), ks)
        entries = None
        if staging.entries > 0:
            in_step: gl.constexpr = ring.entries.shape[2]
            view = _part(
                ring.entries.index(stage), PLACE, CHUNK * in_step // chunks, (in_step + chunks - 1) // chunks
            )
            entries = _repeated(view, ks)
        return staging.decode(words, ks // 2 % 4, entries, dtype)
    else:
        width: gl.constexpr = ring.b.shape[2] // in_box
        codes: tl.tuple = ()
        for plane in gl.static_range(factors.planes):
            view = _part(ring.b.index(box + plane * in_plane), PLACE, CHUNK % in_box * width, width)
            codes += (view.load(OPERAND),)
        weights = factors.decode(codes if factors.planes > 1 else codes[0], None, dtype, factors.capability)
        return gl.convert_layout(weights, OPERAND, assert_trivial=True)


@gluon.jit
def _part(stage: tl.tensor, PLACE: gl.constexpr, START: gl.constexpr, COUNT: gl.constexpr) -> tl.tensor:
    """Of a stage [columns of b, n], one unit's rows and COUNT of the n."""
    return stage.slice(PLACE * UNIT, UNIT).slice(START, COUNT, dim=1)


@gluon.jit
def _repeated(view: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Load [64, n], and repeat each value to fill the shape and layout of `like`. That costs no register."""
    spans = like.reshape(UNIT, view.shape[1], like.shape[1] // view.shape[1])
    values, _ = gl.broadcast(view.load(gl.SliceLayout(2, spans.type.layout))[:, :, None], spans)
    return gl.convert_layout(values.reshape(like.shape), like.type.layout, assert_trivial=True)
