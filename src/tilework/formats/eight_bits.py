"""What int8 and fp8 share: a weight is its code times a scale.

A scale serves a whole output, a group of one output's inputs, or a block of 128 outputs by such a group.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tilework.formats.format import Decoding, Format, Packed, Scaling, Scheme
from tilework.runtime.buffer import Buffer, dtype_name
from tilework.runtime.checks import FLOATS, check_dtype, check_power_of_two, check_shape_among
from tilework.runtime.sizes import ceil_div

BLOCK = 128
LARGEST_CODES = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 240.0}
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # its reciprocal is finite


class EightBits(Format):
    fragments: Any = ()
    decoder: Any
    gains_by_smoothing = True

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        codes, scale = weight.codes, weight.scale
        check_dtype(name_of("codes"), codes.dtype, self.dtypes)
        self.refuse_other_parts(weight, name_of)
        if scale is None:
            subject = f"{name_of('codes')} is {dtype_name(codes.dtype)}"
            raise ValueError(f"{subject}, so it needs its scale; pass {name_of('scale')}.")
        check_dtype(name_of("scale"), scale.dtype, FLOATS)
        *stack, outputs, inputs = codes.shape
        groups = ceil_div(inputs, weight.group_size or BLOCK)
        shapes = [(outputs,), (outputs, 1)] if weight.group_size is None or groups <= 1 else []
        shapes += [(ceil_div(outputs, BLOCK), groups), (outputs, groups)]
        check_shape_among(name_of("scale"), scale, [(*stack, *each) for each in shapes])
        if weight.inputs is not None:
            check_dtype(name_of("inputs"), weight.inputs, [codes.dtype])
            if group_size := self.scaling(weight).group_size:  # the inputs are quantised in the same groups
                check_power_of_two(f"With quantised inputs, {name_of('group_size')}", group_size, 32, 2**30)

    def scaling(self, weight: Packed) -> Scaling:
        scale: Any = weight.scale
        scale = scale if scale.ndim == weight.codes.ndim else scale.unsqueeze(scale.ndim)
        outputs = 1 if scale.shape[-2] == weight.codes.shape[-2] else BLOCK
        by_output = outputs == 1 and scale.shape[-1] <= 1
        return Scaling(scale, None if by_output else weight.group_size or BLOCK, outputs)

    def round(
        self, weight: torch.Tensor, scheme: Scheme, group_size: int | None, zero_point: bool, importance: Any
    ) -> Packed:
        if zero_point:
            raise ValueError("zero_point is True, but 8-bit codes have none; leave it False.")
        dtype, (outputs, inputs) = scheme.inputs or self.dtypes[0], weight.shape
        if scheme.block is None:
            codes, scale = quantize(weight, dtype, group_size)
        elif group_size is not None:
            raise ValueError(
                f"group_size is given, but this scheme has blocks of {scheme.block}; leave it out."
            )
        else:
            side = group_size = scheme.block
            blocks = F.pad(weight, (0, -inputs % side, 0, -outputs % side)).unflatten(0, (-1, side))
            # With each band of outputs transposed, a block is one group of a row.
            codes, scale = quantize(blocks.mT.flatten(1), dtype, side * side)
            codes = codes.unflatten(1, (-1, side)).mT.flatten(0, 1)[:outputs, :inputs]
        return Packed(codes, scale, format=self.name, group_size=group_size, inputs=scheme.inputs)

    def decode(self, weight: Packed, dtype: torch.dtype, outputs: slice) -> torch.Tensor:
        codes, (scale, group_size, block) = weight.codes, self.scaling(weight)
        rows, columns = (torch.arange(size, device=codes.device) for size in codes.shape[-2:])
        scale = scale.index_select(-2, rows[outputs] // block)
        scale = scale if group_size is None else scale.index_select(-1, columns // group_size)
        return codes[..., outputs, :].to(torch.promote_types(dtype, torch.float32)).mul_(scale).to(dtype)

    def for_kernel(self, weight: Packed) -> tuple[Buffer, Decoding | None]:
        return weight.codes, None if weight.inputs else Decoding(self.decoder, fragments=self.fragments)


def by_row(weight: Packed) -> Packed:
    """With any scales of blocks repeated for each output."""
    outputs = weight.shape[-2]
    if weight.scale is None or weight.scaling is None or weight.scaling.outputs == 1:
        return weight
    return weight._replace(scale=weight.scale.repeat_interleave(BLOCK, -2)[..., :outputs, :].contiguous())


def quantize(
    values: torch.Tensor, dtype: torch.dtype, group_size: int | None = None, rounding: str = "nearest"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales [rows, groups] for float32 [rows, columns], with `tw.smoothquant`'s bits."""
    rows, columns = values.shape
    if group_size is not None:
        span = max(1, min(group_size, columns))
        codes, scales = quantize(F.pad(values, (0, -columns % span)).reshape(-1, span), dtype, None, rounding)
        groups = ceil_div(columns, span)
        return codes.view(rows, groups * span)[:, :columns], scales.view(rows, groups)
    peaks = values.abs().amax(1, keepdim=True) if columns else values.new_zeros(rows, 1)
    # On a GPU, PyTorch divides by a number through its reciprocal, and by a tensor exactly.
    largest = LARGEST_CODES[dtype] if values.is_cpu else values.new_full((), LARGEST_CODES[dtype])
    scales = peaks.div(largest).clamp_min_(SMALLEST_SCALE).masked_fill_(peaks == 0, 1)
    scales = scales.nan_to_num_(torch.nan, torch.nan)
    quotients = values.div(scales).nan_to_num_(0)
    if dtype == torch.int8 and rounding == "nearest":
        quotients.round_()
    return quotients.to(dtype), scales
