"""e2m1 codes: a sign, 2 bits of exponent and 1 of fraction. Small groups have a scale of one byte.

A code times its scale has at most 6 significant bits, so the decoders apply the scales, exactly.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from tilework.formats import four_bits, fp4_fragments
from tilework.formats.format import Decoding, Packed, Scaling, Scheme
from tilework.formats.four_bits import halves, spread
from tilework.formats.fp4_fragments import e8m0_value
from tilework.formats.fp8 import E4M3, Fp8, decode_e4m3
from tilework.runtime.buffer import Buffer
from tilework.runtime.checks import check_broadcasts, check_dtype, check_shape

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS, _E8M0_NAN = 127, 255


@triton.jit
def _scaled(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    """One multiplication copies a code to the sign, and to the lowest bits of exponent and the highest of
    fraction. There it means 2^-126 of its value in bf16, and 2^-14 in fp16."""
    words = spread(codes, CAPABILITY)
    if DTYPE.is_bf16() and CAPABILITY >= 90:
        values = halves(words * 0x1040 & -0x7E3F7E40, DTYPE) * tl.full((1, 1), 2.0**126, DTYPE)  # 0x81C081C0
    else:
        bits = (words & 0x00080008) << 12 | (words & 0x00070007) << 9
        values = (halves(bits, tl.float16) * tl.full((1, 1), 2.0**14, tl.float16)).to(DTYPE)
    columns: tl.constexpr = scales.shape[0]
    groups: tl.constexpr = scales.shape[1]
    span: tl.constexpr = values.shape[1] // groups
    return values * scales.to(DTYPE)[:, :, None].broadcast_to(columns, groups, span).reshape(values.shape)


@triton.jit
def decode_mxfp4(
    codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    """fp16 lacks an e8m0's range, so gets fp32."""
    return _scaled(codes, e8m0_value(scales), tl.float32 if DTYPE.is_fp16() else DTYPE, CAPABILITY)


@triton.jit
def decode_nvfp4(
    codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, CAPABILITY: tl.constexpr
) -> tl.tensor:
    return _scaled(codes, decode_e4m3(scales, None, DTYPE, CAPABILITY), DTYPE, CAPABILITY)


class Fp4(four_bits.FourBits):
    group_size: int
    decoder: Any
    fragments: Any

    def held(self, weight: Packed) -> Packed:
        return weight._replace(group_size=weight.group_size or self.group_size)

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        self._check_group_size(name_of("group_size"), weight.group_size)
        super().check(weight, name_of)

    def decode(self, weight: Packed, dtype: torch.dtype, outputs: slice) -> torch.Tensor:
        wide, scale = torch.promote_types(dtype, torch.float32), weight.scale
        assert scale is not None
        magnitudes = torch.tensor(_MAGNITUDES, dtype=wide, device=scale.device)
        values = four_bits.looked_up(weight.codes[..., outputs, :], torch.cat([magnitudes, -magnitudes]))
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        values *= four_bits.by_input(scale[..., outputs, :].to(wide), weight)
        if weight.global_scale is not None:
            values *= weight.global_scale[..., outputs, None]
        return values.to(dtype)

    def for_kernel(self, weight: Packed) -> tuple[Buffer, Decoding]:
        scale: Any = weight.scale
        table = replace(scale, dtype=torch.uint8)
        return weight.codes, Decoding(self.decoder, 2, table, self.group_size, fragments=self.fragments)

    def _check_group_size(self, name: str, given: int | None) -> None:
        if given not in (None, self.group_size):
            raise ValueError(
                f"{name} is {given}, but this format has groups of {self.group_size}; leave it out."
            )

    def _groups(self, weight: torch.Tensor, group_size: int | None, zero_point: bool) -> torch.Tensor:
        self._check_group_size("group_size", group_size)
        if zero_point:
            raise ValueError("zero_point is True, but e2m1 codes have none; leave it False.")
        return four_bits.in_groups(weight, self.group_size)


class Mxfp4(Fp4):
    """A weight is `code * 2^(scale - 127)`. Activations may be quantised to fp8, with one scale a token."""

    name, scale_dtypes, group_size, decoder = "mxfp4", (torch.uint8,), 32, staticmethod(decode_mxfp4)
    dtypes, fragments = Fp8.dtypes, fp4_fragments.MXFP4
    schemes = {"mxfp4": Scheme("mxfp4"), "mxfp4-fp8": Scheme("mxfp4", E4M3)}  # noqa: RUF012

    def held(self, weight: Packed) -> Packed:
        scale: Any = weight.scale
        is_e8m0 = scale.dtype == torch.float8_e8m0fnu  # which few operations take
        return super().held(weight._replace(scale=scale.view(torch.uint8) if is_e8m0 else scale))

    def check_values(self, weight: Packed) -> None:
        scale: Any = weight.scale
        if (scale == _E8M0_NAN).any():
            raise ValueError(f"scale holds {_E8M0_NAN}, which is NaN in e8m0; every scale must be finite.")

    def round(
        self, weight: torch.Tensor, scheme: Scheme, group_size: int | None, zero_point: bool, importance: Any
    ) -> Packed:
        """A group's peak comes to lie between 4 and 8, where it may be clipped, or between 2 and 4."""
        groups = self._groups(weight, group_size, zero_point)
        top = groups.abs().amax(-1, keepdim=True).view(torch.int32) >> 23
        exponents = [(top - below).clamp(1, 2 * _E8M0_BIAS - 2) for below in (2, 1)]
        scale = _best_scale(groups, [(each << 23).view(torch.float32) for each in exponents])
        codes = four_bits.pack(_codes(groups / scale), weight.shape[1])
        exponent = (scale[..., 0].view(torch.int32) >> 23).to(torch.uint8)
        return Packed(codes, exponent, format=self.name, group_size=self.group_size, inputs=scheme.inputs)


class Nvfp4(Fp4):
    """A weight is `code * scale * global_scale`. The last waits for the epilogue."""

    name, scale_dtypes, group_size, decoder = "nvfp4", (E4M3,), 16, staticmethod(decode_nvfp4)
    extras, fragments = ("global_scale",), fp4_fragments.NVFP4
    schemes = {"nvfp4": Scheme("nvfp4")}  # noqa: RUF012

    def held(self, weight: Packed) -> Packed:
        """With a global scale for each output, so that a stack can be indexed like its other parts."""
        if weight.global_scale is not None:
            check_broadcasts("global_scale", weight.global_scale, weight.shape[:-1])
            weight = weight._replace(global_scale=weight.global_scale.expand(weight.shape[:-1]).contiguous())
        return super().held(weight)

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        super().check(weight, name_of)
        if weight.global_scale is not None:
            check_dtype(name_of("global_scale"), weight.global_scale.dtype, [torch.float32])
            check_shape(name_of("global_scale"), weight.global_scale, weight.shape[:-1])

    def scaling(self, weight: Packed) -> Scaling | None:
        scale = weight.global_scale
        return None if scale is None else Scaling(scale.unsqueeze(scale.ndim), None, 1)

    def round(
        self, weight: torch.Tensor, scheme: Scheme, group_size: int | None, zero_point: bool, importance: Any
    ) -> Packed:
        """A group's peak becomes 6 or 4. The latter gives up a code, but avoids the wide gap between them."""
        groups = self._groups(weight, group_size, zero_point)
        peaks = groups.abs().amax(-1, keepdim=True)
        overall = peaks.amax(1, keepdim=True) if weight.shape[1] else peaks.sum(1, keepdim=True)
        overall = (overall / (4 * torch.finfo(E4M3).max)).clamp(min=torch.finfo(torch.float32).tiny)
        groups, smallest = groups / overall, 2.0**-9
        scales = [(peaks / overall / top).clamp(smallest, 448).to(E4M3).float() for top in (6, 4)]
        scale = _best_scale(groups, scales)
        codes = four_bits.pack(_codes(groups / scale), weight.shape[1])
        return Packed(codes, scale[..., 0].to(E4M3), None, overall[:, 0, 0], self.name, self.group_size)


def _nearest(magnitudes: torch.Tensor) -> torch.Tensor:
    """Ties go to the even code."""
    step = torch.where(magnitudes < 2, 0.5, torch.where(magnitudes < 4, 1.0, 2.0))
    return (magnitudes / step).round_().mul_(step).clamp_(max=_MAGNITUDES[-1])


def _codes(values: torch.Tensor) -> torch.Tensor:
    nearest = _nearest(values.abs())
    places = torch.where(nearest <= 2, 2 * nearest, torch.where(nearest <= 4, nearest + 2, 7))
    return places + 8 * (values < 0)


def _best_scale(groups: torch.Tensor, scales: list[torch.Tensor]) -> torch.Tensor:
    def error(scale: torch.Tensor) -> torch.Tensor:
        quotients = groups.abs() / scale
        return (_nearest(quotients) - quotients).square_().sum(-1, keepdim=True) * (scale / scales[0]) ** 2

    return four_bits.least_error((error(each), each) for each in scales)[0]
