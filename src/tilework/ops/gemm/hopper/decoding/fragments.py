"""From a stage's codes to one unit's weights [64, chunk], in the registers where wgmma reads them.

`ks` holds each weight's place in the chunk, and has that layout.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilework.ops.gemm.common.arguments import Factors
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.decoding.arguments import UNIT, Ring, Staging

_ALL_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def largest(ring: Ring, stage: tl.tensor) -> tl.tensor:
    """Of the values behind the stage's entries."""
    return gl.max(ring.peaks.index(stage).load(_ALL_TO_A_THREAD), 0)


@gluon.jit
def load(
    ring: Ring,
    stage: tl.tensor,
    ks: tl.tensor,
    factors: Factors,
    staging: Staging,
    TURN: gl.constexpr,
) -> tl.tuple:
    """Each plane's codes, then any entries, then any scales that multiply the weights.

    TURN counts through the step's chunks, one unit after another.
    """
    chunks: gl.constexpr = staging.chunks
    PLACE: gl.constexpr = TURN // chunks
    CHUNK: gl.constexpr = TURN % chunks
    in_plane: gl.constexpr = staging.boxes // factors.planes
    in_box: gl.constexpr = chunks // in_plane
    box = stage * staging.boxes + CHUNK // in_box
    loaded: tl.tuple = ()
    if staging.decode is not None:
        # A register holds two weights, or four in fp8. Where their codes are a single byte, four lanes load
        # the same word, which shared memory broadcasts, and each picks its own byte.
        WORD: gl.constexpr = gl.uint32 if factors.codes_in_byte * ring.a.dtype.itemsize == 4 else gl.uint16
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(ring.b.shape[2], WORD.primitive_bitwidth)
        in_row: gl.constexpr = ring.b.shape[2] // WORD.itemsize
        words = releases.reinterpret(ring.b, WORD, [ring.b.shape[0], ring.b.shape[1], in_row], LAYOUT)
        loaded += (_repeated(words.index(box), ks, PLACE, CHUNK % in_box, in_box).to(gl.uint32),)
    else:
        width: gl.constexpr = ring.b.shape[2] // in_box
        for plane in gl.static_range(factors.planes):
            view = part(ring.b.index(box + plane * in_plane), PLACE, CHUNK % in_box * width, width)
            loaded += (view.load(ks.type.layout),)
    if staging.entries_in_step:
        loaded += (_repeated(ring.entries.index(stage), ks, PLACE, CHUNK, chunks),)
    if staging.scales_in_step and not staging.summed:
        loaded += (_repeated(ring.scales.index(stage), ks, PLACE, CHUNK, chunks),)
    return loaded


@gluon.jit
def decode(
    loaded: tl.tuple, ks: tl.tensor, factors: Factors, staging: Staging, CAREFUL: gl.constexpr
) -> tl.tensor:
    dtype: gl.constexpr = factors.a.pointer.dtype.element_ty
    if staging.decode is None:
        weights = factors.decode(loaded if factors.planes > 1 else loaded[0], None, dtype, factors.capability)
        return gl.convert_layout(weights, ks.type.layout, assert_trivial=True)
    else:
        entries = loaded[1] if staging.entries_in_step else None
        DECODE: gl.constexpr = staging.careful if CAREFUL else staging.decode
        weights = DECODE(loaded[0], ks // 2 % 4, entries, dtype)
        if staging.scales_in_step and not staging.summed:
            scales = loaded[len(loaded) - 1]
            weights = gl.inline_asm_elementwise(
                "mul.bf16x2 $0, $1, $2;", "=r,r,r", [weights, scales], gl.bfloat16, True, 2
            )
        return weights


@gluon.jit
def packed(weights: tl.tensor) -> tl.tensor:
    """fp8 as one int32 in every four, or LLVM would carry each byte around a loop in its own register."""
    if weights.dtype.is_fp8():
        return gl.inline_asm_elementwise("mov.b32 $0, $4;", "=r,=r,=r,=r,r", [weights], gl.int32, True, 4)
    else:
        return weights


@gluon.jit
def unpacked(weights: tl.tensor) -> tl.tensor:
    if weights.dtype.is_int32():
        return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [weights], gl.float8e5, True, 4)
    else:
        return weights


@gluon.jit
def part(stage: tl.tensor, PLACE: gl.constexpr, START: gl.constexpr, COUNT: gl.constexpr) -> tl.tensor:
    """Of a stage [columns of b, n], one unit's rows and COUNT of the n."""
    return stage.slice(PLACE * UNIT, UNIT).slice(START, COUNT, dim=1)


@gluon.jit
def _repeated(
    stage: tl.tensor, ks: tl.tensor, PLACE: gl.constexpr, CHUNK: gl.constexpr, CHUNKS: gl.constexpr
) -> tl.tensor:
    """Load one chunk's share of a stage, and repeat each value for its weights. That costs no register."""
    count: gl.constexpr = (stage.shape[1] + CHUNKS - 1) // CHUNKS
    spans = ks.reshape(UNIT, count, ks.shape[1] // count)
    values = part(stage, PLACE, CHUNK * stage.shape[1] // CHUNKS, count).load(
        gl.SliceLayout(2, spans.type.layout)
    )
    values, _ = gl.broadcast(values[:, :, None], spans)
    return gl.convert_layout(values.reshape(ks.shape), ks.type.layout, assert_trivial=True)
