"""int8 codes, without a zero point."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tilework.formats.eight_bits import EightBits
from tilework.formats.format import Fragments, Packed, Scheme
from tilework.runtime.checks import check_range

LONGEST_INT8_K = 2**17 - 1  # so many products of -128 and -128 still fit the int32 accumulator

# Triton converts to fp16 with I2F, which is too slow to keep up with memory. Instead, the bytes 0x64 and
# code + 128 together are the fp16 number 1152 + code.
_TO_FP16 = tl.constexpr("""{ .reg .b32 biased, bias; xor.b32 biased, $2, 0x80808080; mov.b32 bias, 0x64806480;
    prmt.b32 $0, biased, 0x64, 0x4140; prmt.b32 $1, biased, 0x64, 0x4342;
    sub.f16x2 $0, $0, bias; sub.f16x2 $1, $1, bias; }""")


@triton.jit
def decode_int8(codes: tl.tensor, entries: None, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    """Exact even in bf16, which has 8 significant bits."""
    if DTYPE.is_fp16() and CAPABILITY > 0:
        return tl.inline_asm_elementwise(_TO_FP16, "=r,=r,r", [codes], tl.float16, True, 4)
    else:
        return codes.to(DTYPE)


# As a bf16 of the least exponents, code + 128 is proportional to itself. One fma makes it code / 128.
_TO_BF16 = tl.constexpr("""{ .reg .b32 biased, raise, one; prmt.b32 biased, $1, 0, 0x4140;
    xor.b32 biased, biased, 0x00800080; mov.b32 raise, 0x7e807e80; mov.b32 one, 0xbf80bf80;
    fma.rn.bf16x2 $0, biased, raise, one; }""")


@triton.jit
def _fragment(words: tl.tensor, byte: tl.tensor, entries: None, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(_TO_BF16, "=r,r,r", [words], tl.bfloat16, True, 2)


class Int8(EightBits):
    name, dtypes, decoder = "int8", (torch.int8,), staticmethod(decode_int8)
    fragments = ((torch.bfloat16, Fragments(_fragment, None, 128)),)
    schemes = {"int8": Scheme("int8", torch.int8), "int8-weights": Scheme("int8")}  # noqa: RUF012

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        super().check(weight, name_of)
        if weight.inputs is not None:
            check_range(
                f"The number of inputs of an int8 {name_of('codes')}", weight.shape[-1], 0, LONGEST_INT8_K
            )
