"""bf16 in 12 bits: the sign, all 7 bits of fraction, and 4 bits of exponent with gradual underflow.

A code means `2^(exponent - 8) * 1.fraction`, or `2^-7 * 0.fraction` if its exponent is 0. fp16 and bf16 both
hold every such value exactly. A row's scale is the power of two that gives its largest weight exponent 15,
and waits for the epilogue.

A code lies in a 16-bit word as in a bf16, which leaves bits 11 to 14 spare. A row is padded to blocks of 64
inputs and stored as three planes. Plane p has 16 words for each block: its inputs 16p to 16p + 15. The spare
bits of the same three words hold inputs 48 to 63. So a step of K loads three runs, and each K=16 fragment of
an MMA is decoded where it lies, with no shuffle.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tilework.formats.format import Decoding, Format, Packed, Scaling, Scheme
from tilework.runtime.buffer import Buffer
from tilework.runtime.checks import FLOATS, check_dtype, check_shape
from tilework.runtime.sizes import ceil_div

_BLOCK, _PLANES, _RUN = 64, 3, 16  # a block's inputs, and its words in each plane
_SIGN = -0x8000
# Read as a bf16, a code is 2^-119 of its value.
_RAISED = tl.constexpr(119)

# These decode two weights at once, and $2 or $4 is 2^119 twice. mul.bf16x2 takes subnormals at full speed.
_OWN = tl.constexpr("{ .reg .b32 code; and.b32 code, $1, 0x87ff87ff; mul.bf16x2 $0, code, $2; }")
_FOURTH = tl.constexpr("""{ .reg .b32 code, part; shr.b32 code, $1, 11; and.b32 code, code, 0x000f000f;
    shr.b32 part, $2, 7; lop3.b32 code, part, 0x00f000f0, code, 0xea;
    shr.b32 part, $3, 3; lop3.b32 code, part, 0x07000700, code, 0xea;
    shl.b32 part, $3, 1; lop3.b32 code, part, 0x80008000, code, 0xea; mul.bf16x2 $0, code, $4; }""")


@triton.jit
def _values(words: tl.tensor) -> tl.tensor:
    """In fp32, with no subnormal on the way. `normal` wrongly gives exponent 0 a leading one. Doubling it
    and taking that one off gives less for those codes, and no less for the others."""
    normal = (((words & 0x7FF) << 16) + (_RAISED << 23)).to(tl.float32, bitcast=True)
    magnitude = tl.minimum(normal, 2 * normal - 2.0**-7).to(tl.int32, bitcast=True)
    return (magnitude | (words & 0x8000) << 16).to(tl.float32, bitcast=True)


@triton.jit
def decode_bf12(planes: tl.tuple, entries: None, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    a, b, c = planes
    if CAPABILITY >= 90:
        factor = tl.cast(2.0**_RAISED, tl.bfloat16)
        first = tl.inline_asm_elementwise(_OWN, "=r,r,r", [a, factor], tl.bfloat16, True, 2)
        second = tl.inline_asm_elementwise(_OWN, "=r,r,r", [b, factor], tl.bfloat16, True, 2)
        third = tl.inline_asm_elementwise(_OWN, "=r,r,r", [c, factor], tl.bfloat16, True, 2)
        fourth = tl.inline_asm_elementwise(_FOURTH, "=r,r,r,r,r", [a, b, c, factor], tl.bfloat16, True, 2)
    else:
        a, b, c = a.to(tl.int32), b.to(tl.int32), c.to(tl.int32)
        first, second, third = _values(a), _values(b), _values(c)
        fourth = _values(a >> 11 & 0xF | b >> 7 & 0xF0 | c >> 3 & 0x700 | c << 1 & 0x8000)
    columns: tl.constexpr = a.shape[0]
    blocks: tl.constexpr = a.shape[1] // 16
    runs = tl.join(tl.join(first, third), tl.join(second, fourth)).reshape(columns, blocks, 16, 4)
    return runs.permute(0, 1, 3, 2).reshape(columns, 64 * blocks).to(DTYPE)


class Bf12(Format):
    """`group_size` is the number of inputs, which the padded codes do not tell."""

    name = "bf12"
    schemes = {"bf12": Scheme("bf12")}  # noqa: RUF012

    def shape(self, weight: Packed) -> tuple[int, ...]:
        *rows, words = weight.codes.shape
        return *rows, words and (weight.group_size or words // (_PLANES * _RUN) * _BLOCK)

    def held(self, weight: Packed) -> Packed:
        return weight._replace(group_size=max(weight.shape[-1], 1))

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        check_dtype(name_of("codes"), weight.codes.dtype, [torch.int16])
        self.refuse_other_parts(weight, name_of)
        (*rows, inputs), words = weight.shape, weight.codes.shape[-1]
        if words % (_PLANES * _RUN):
            raise ValueError(f"{name_of('codes')} has rows of {words} words; bf12 has 48 for each 64 inputs.")
        if words != ceil_div(inputs, _BLOCK) * _PLANES * _RUN:
            most = words // (_PLANES * _RUN) * _BLOCK
            raise ValueError(
                f"{name_of('group_size')} is {inputs}, but in bf12 it is the number of inputs, and "
                f"{name_of('codes')} holds from {most - _BLOCK + 1} to {most}."
            )
        assert weight.scale is not None
        check_dtype(name_of("scale"), weight.scale.dtype, FLOATS)
        check_shape(name_of("scale"), weight.scale, (*rows, 1))

    def scaling(self, weight: Packed) -> Scaling:
        scale: Any = weight.scale
        return Scaling(scale, None, 1)

    def round(
        self, weight: torch.Tensor, scheme: Scheme, group_size: int | None, zero_point: bool, importance: Any
    ) -> Packed:
        """To bf16 first. Only a weight under 2^-14 of its row's largest can then lose bits."""
        if group_size is not None:
            raise ValueError("group_size is given, but bf12 has one scale a row; leave it out.")
        if zero_point:
            raise ValueError("zero_point is True, but bf12 has none; leave it False.")
        inputs, largest = weight.shape[1], torch.finfo(torch.bfloat16).max
        padded = F.pad(weight, (0, -inputs % _BLOCK)).clamp(-largest, largest).bfloat16()
        magnitudes = padded.abs()
        # A scale is at least 2^-119, where the codes' subnormals are bf16's own.
        top = F.pad(magnitudes.view(torch.int16) >> 7, (0, 1), value=15).amax(1, keepdim=True)
        scale = (top.int() - 7 << 23).view(torch.float32)
        values = magnitudes / scale
        normal = (values.view(torch.int32) >> 16) - (_RAISED.value << 7)
        codes = torch.where(values < 2.0**-7, (values * 2.0**14).round().int(), normal).short()
        a, b, c, d = (codes | padded.view(torch.int16) & _SIGN).unflatten(1, (-1, 4, _RUN)).unbind(2)
        planes = a | (d & 0xF) << 11, b | (d & 0xF0) << 7, c | (d & 0x700) << 3 | d >> 1 & 0x4000
        return Packed(torch.stack(planes, 1).flatten(1), scale, format=self.name, group_size=max(inputs, 1))

    def decode(self, weight: Packed, dtype: torch.dtype, outputs: slice) -> torch.Tensor:
        part = weight.map(lambda each: each[..., outputs, :])
        a, b, c = part.codes.unflatten(-1, (_PLANES, -1, _RUN)).unbind(-3)
        fourth = a >> 11 & 0xF | b >> 7 & 0xF0 | c >> 3 & 0x700 | c << 1 & _SIGN
        words = torch.stack([a, b, c, fourth], -2).flatten(-3)[..., : weight.shape[-1]]
        # In fp16's fields the same bits, subnormals included, mean 2^-7 of the value.
        values = ((words & 0x7FF) << 3 | words & _SIGN).view(torch.float16)
        wide = values.to(torch.promote_types(dtype, torch.float32))
        return wide.mul_(2**7).mul_(self.scaling(part).scale).to(dtype)

    def some_inputs(self, weight: Packed, start: int, stop: int) -> Packed:
        """Rounding again loses nothing, since no row's largest weight grows."""
        floats = self.decode(weight, torch.float32, slice(None))[..., start:stop]
        rows = self.round(floats.flatten(0, -2), self.schemes[self.name], None, False, None)
        return rows.map(lambda each: each.unflatten(0, floats.shape[:-1]))

    def for_kernel(self, weight: Packed) -> tuple[Buffer, Decoding]:
        return weight.codes, Decoding(decode_bf12, inputs_in_planes=weight.shape[-1])
