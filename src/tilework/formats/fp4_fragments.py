"""MXFP4's and NVFP4's decoders for wgmma's registers. `format.Fragments` describes their arguments."""

import torch
import triton
import triton.language as tl

from tilework.formats.format import Fragments
from tilework.formats.fp8 import E4M3, decode_e4m3

# prmt puts each of the lane's two codes in the top of a byte, and extends its sign to 16 bits. The shift then
# moves its magnitude to the lowest bits of exponent and the highest of fraction. There it means 2^-126 of its
# value in bf16, and 2^-14 in fp16.
_PAIR = """{{ .reg .b32 bits; shl.b32 bits, $1, 4; prmt.b32 bits, bits, $1, $3; shl.b32 bits, bits, {shift};
    and.b32 bits, bits, {mask}; mul.{type}x2 $0, bits, $5; }}"""
_BF16_PAIR = tl.constexpr(_PAIR.format(type="bf16", shift=2, mask="0x81c081c0"))
_FP16_PAIR = tl.constexpr(_PAIR.format(type="f16", shift=5, mask="0x8e008e00"))
_RAISED = tl.constexpr(126 << 7)  # added to a bf16's bits, it multiplies by 2^126
_LARGEST_RAISED = 128  # the e8m0 of 2. Times 2^126, a larger one overflows
_HEADROOM = tl.constexpr(7)  # the largest e4m3 times 2^(126 - 7) fits a bf16, and times 2^(14 - 7) an fp16

# The codes index a table of their eight magnitudes in e5m2, times 2^13, whose exponents the entry lowers.
_FOUR = tl.constexpr("""{ .reg .b32 codes, low, high, signs;
    mad.lo.s32 low, $5, -0x04040400, 0x72706c00;
    mad.lo.s32 high, $5, -0x04040404, 0x7a787674; and.b32 codes, $1, 0x7777; prmt.b32 low, low, high, codes;
    shl.b32 signs, $1, 4; prmt.b32 signs, signs, $1, 0x5140; lop3.b32 $0, signs, 0x80808080, low, 0xea; }""")
_LONGEST_DROP = tl.constexpr(26)  # the least magnitude is then e5m2's least normal number


@triton.jit
def e8m0_value(scales: tl.tensor) -> tl.tensor:
    """An e8m0 is an fp32's exponent, except that 0 means 2^-127."""
    return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _pair(words: tl.tensor, byte: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    PTX: tl.constexpr = _BF16_PAIR if DTYPE.is_bf16() else _FP16_PAIR
    selector = byte * 0x1111 + 0xC480
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r,r,r", [words, selector, scales], DTYPE.value, True, 2)


@triton.jit
def _mxfp4_scales(scales: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor]:
    return ((scales.to(tl.int16) << 7) + _RAISED,)


@triton.jit
def _pair_of_large_scales(
    words: tl.tensor, byte: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """The same in two multiplications. An entry that overflowed still has all the e8m0's bits."""
    values = _pair(words, byte, tl.cast(2.0**126, DTYPE), DTYPE)
    powers = tl.maximum(scales - _RAISED, 1 << 6).to(tl.int16)
    return tl.inline_asm_elementwise(
        "mul.bf16x2 $0, $1, $2;", "=r,r,r", [values, powers], DTYPE.value, True, 2
    )


@triton.jit
def _nvfp4_scales(scales: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor]:
    RAISE: tl.constexpr = 2.0 ** ((126 if DTYPE.is_bf16() else 14) - _HEADROOM)
    return (decode_e4m3(scales, None, DTYPE, 90) * tl.cast(RAISE, DTYPE),)


@triton.jit
def _drops(scales: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """fp8 lacks an e8m0's range, so a step's largest scale multiplies its sum, and the rest are relative.

    One under 2^-26 of the largest counts as that much, which is far below what an fp8 sum resolves.
    """
    largest = tl.max(scales.to(tl.int32), 1)[:, None]
    return tl.minimum(largest - scales.to(tl.int32), _LONGEST_DROP).to(tl.int16), e8m0_value(largest)


@triton.jit
def _mxfp4_in_fp8(words: tl.tensor, byte: tl.tensor, drops: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(
        _FOUR, "=r,r,r,r,r,r,r,r,r", [words, drops.to(tl.uint16).to(tl.uint32)], tl.float8e5, True, 4
    )


MXFP4 = (
    (torch.bfloat16, Fragments(_pair, _mxfp4_scales, 1, _pair_of_large_scales, _LARGEST_RAISED)),
    (E4M3, Fragments(_mxfp4_in_fp8, _drops, 2.0**-13)),
)
NVFP4 = tuple(
    (dtype, Fragments(_pair, _nvfp4_scales, 2.0**_HEADROOM.value))
    for dtype in (torch.bfloat16, torch.float16)
)
