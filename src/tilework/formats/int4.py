"""A weight is `(code - zero) * scale`, with a scale and perhaps a zero point for each group of its inputs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from tilework.formats import four_bits
from tilework.formats.format import Decoding, Fragments, Packed, Scaling, Scheme
from tilework.formats.four_bits import halves, spread
from tilework.runtime.buffer import Buffer
from tilework.runtime.checks import FLOATS, check_dtype, check_shape

_GROUP_SIZE = 128
# Codes are chosen for the rounded scale, so its few bits lose nothing. In fp32, scales are 6% of the bytes.
_SCALE_DTYPE = torch.bfloat16
_MIDDLE = tl.constexpr(8)  # the zero point of a symmetric weight
_HIGHEST_ZERO = 16  # GPTQ stores a zero point less one, in 4 bits
# Shares of a group's range to try. Clipping its extremes gives all its other weights finer steps.
_SHARES = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6)
_SIGNED_SHARES = _SHARES[:6]  # that range is narrower to begin with


@triton.jit
def decode_int4(
    codes: tl.tensor, zero: tl.tensor, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    """As the lowest bits of 128 in bf16, or of 1024 in fp16, a code adds itself to that number."""
    NARROW: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    BASE: tl.constexpr = 128 if DTYPE.is_bf16() else 1024
    raised = halves(spread(codes, CAPABILITY) | (0x43004300 if DTYPE.is_bf16() else 0x64006400), NARROW)
    if zero is None:
        return (raised - tl.full((1, 1), BASE + _MIDDLE, NARROW)).to(DTYPE)
    else:
        return (raised - (zero.to(tl.float32) + BASE).to(NARROW)).to(DTYPE)


# prmt copies the lane's byte to both halves, and each keeps one nibble. As subnormals they are proportional
# to the codes, the upper one 16 times as much, so a single fma scales both and subtracts the zero point.
_PAIR = """{{ .reg .b32 codes, raise; prmt.b32 codes, $1, 0, $3; and.b32 codes, codes, 0x00f0000f;
    mov.b32 raise, {raise_by}; fma.rn.{type}x2 $0, codes, raise, $5; }}"""
_BF16_PAIR = tl.constexpr(_PAIR.format(type="bf16", raise_by="0x7b807d80"))  # 2^120 and 2^124
_FP16_PAIR = tl.constexpr(_PAIR.format(type="f16", raise_by="0x68007800"))  # 2^11 and 2^15
_STEP = tl.constexpr(2.0**-9)  # what a code's lowest bit is then worth


@triton.jit
def _addends(zero: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor]:
    return ((zero.to(tl.float32) * -_STEP).to(DTYPE),)


@triton.jit
def _fragment(words: tl.tensor, byte: tl.tensor, addends: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if addends is None:
        # An fma takes one immediate. With two constants, ptxas would load one again for every pair.
        zero = tl.inline_asm_elementwise("shr.b32 $0, $1, 2;", "=r,r", [byte], tl.int32, True, 1) + _MIDDLE
        addends = _addends(zero, DTYPE)[0]
    PTX: tl.constexpr = _BF16_PAIR if DTYPE.is_bf16() else _FP16_PAIR
    return tl.inline_asm_elementwise(
        PTX, "=r,r,r,r,r,r", [words, byte * 0x1111, addends], DTYPE.value, True, 2
    )


_FRAGMENTS = tuple(
    (dtype, Fragments(_fragment, _addends, 1 / _STEP.value)) for dtype in (torch.bfloat16, torch.float16)
)


class Int4(four_bits.FourBits):
    name, scale_dtypes, extras, weighs_errors = "int4", FLOATS, ("zero",), True
    schemes = {"int4": Scheme("int4")}  # noqa: RUF012

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        super().check(weight, name_of)
        if weight.zero is not None:
            check_dtype(name_of("zero"), weight.zero.dtype, [torch.uint8])
            check_shape(name_of("zero"), weight.zero, self.scaling(weight).scale.shape)

    def check_values(self, weight: Packed) -> None:
        super().check_values(weight)
        if weight.zero is not None and (weight.zero > _HIGHEST_ZERO).any():
            raise ValueError(
                f"zero holds {weight.zero.max()}; a zero point must be from 0 to {_HIGHEST_ZERO}."
            )

    def scaling(self, weight: Packed) -> Scaling:
        scale: Any = weight.scale
        return Scaling(scale, None if scale.shape[-1] == 1 else weight.group_size, 1)

    def round(
        self, weight: torch.Tensor, scheme: Scheme, group_size: int | None, zero_point: bool, importance: Any
    ) -> Packed:
        group_size = group_size or _GROUP_SIZE
        groups = four_bits.in_groups(weight, group_size)
        importance = None if importance is None else four_bits.in_groups(importance[None], group_size)
        scale, zero = four_bits.least_error(_trials(groups, zero_point, importance))
        codes = four_bits.pack(_steps(groups, scale, zero) + zero, weight.shape[1])
        scale, zero = scale[..., 0].to(_SCALE_DTYPE), zero[..., 0].to(torch.uint8)
        return Packed(codes, scale, zero if zero_point else None, None, self.name, group_size)

    def decode(self, weight: Packed, dtype: torch.dtype, outputs: slice) -> torch.Tensor:
        part = weight.map(lambda each: each[..., outputs, :])
        values = torch.arange(16, dtype=torch.promote_types(dtype, torch.float32), device=part.codes.device)
        steps = four_bits.looked_up(part.codes, values - _MIDDLE.value * (part.zero is None))
        if part.zero is not None:
            steps -= four_bits.by_input(part.zero, part)
        return steps.mul_(four_bits.by_input(self.scaling(part).scale, part)).to(dtype)

    def for_kernel(self, weight: Packed) -> tuple[Buffer, Decoding]:
        zeros = weight.zero, weight.group_size or 1
        return weight.codes, Decoding(decode_int4, 2, *zeros, one_a_step=True, fragments=_FRAGMENTS)


def _steps(groups: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
    return (groups / scale).round_().clamp_(-zero, 15 - zero)


def _trials(groups: torch.Tensor, zero_point: bool, importance: Any) -> Iterator[tuple[torch.Tensor, ...]]:
    """The first is plain rounding between the extremes, so no group does worse than that."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    widest = high / 15 - low / 15 if zero_point else torch.maximum(high, -low) / 7.5
    widest = widest.clamp(min=torch.finfo(torch.float32).tiny)
    zero = (-low / widest).round().clamp(0, 15) if zero_point else torch.full_like(low, _MIDDLE.value)
    shares: list[Any] = list(_SHARES)
    if not zero_point:
        # Steps run from -8 to 7, so the scale takes the sign that gives a group's peak the longer side.
        signed = torch.where(high > -low, -7.5 / 8, 7.5 / 8).to(groups.dtype)
        shares = [1.0, *(signed * share for share in _SIGNED_SHARES)]
    for share in shares:
        scale = (widest * share).to(_SCALE_DTYPE).to(groups.dtype)
        # In units of the widest step, so that the squares neither overflow nor vanish.
        errors = (_steps(groups, scale, zero).mul_(scale / widest) - groups / widest).square_()
        yield (errors if importance is None else errors.mul_(importance)).sum(-1, keepdim=True), scale, zero
