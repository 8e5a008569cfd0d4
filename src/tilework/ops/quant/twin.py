"""Quantisation in PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from tilework.ops.quant.problem import LARGEST_CODES, SMALLEST_SCALE
from tilework.runtime.sizes import CPU_PIECE, ceil_div


def quantize(
    values: torch.Tensor, dtype: torch.dtype, group_size: int | None = None, rounding: str = "nearest"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes of float32 [rows, columns], and scales [rows, groups]."""
    rows, columns = values.shape
    if group_size is not None:
        span = max(1, min(group_size, columns))
        codes, scales = quantize(F.pad(values, (0, -columns % span)).reshape(-1, span), dtype, None, rounding)
        groups = ceil_div(columns, span)
        return codes.view(rows, groups * span)[:, :columns], scales.view(rows, groups)
    peaks = values.abs().amax(1, keepdim=True) if columns else values.new_zeros(rows, 1)
    scales = peaks.div(LARGEST_CODES[dtype]).clamp_min_(SMALLEST_SCALE).masked_fill_(peaks == 0, 1)
    scales = scales.nan_to_num_(torch.nan, torch.nan)
    quotients = values.div(scales).nan_to_num_(0)
    if dtype == torch.int8 and rounding == "nearest":
        quotients.round_()
    return quotients.to(dtype), scales


def smoothquant_on_cpu(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    dtype: torch.dtype,
    rounding: str,
    smooth: torch.Tensor | None,
    group_size: int | None,
) -> None:
    for rows in _pieces(x):
        values = x[rows].float() if smooth is None else x[rows].float() * smooth
        out[0][rows], out[1][rows] = quantize(values, dtype, group_size, rounding)


def moe_smoothquant_on_cpu(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    dtype: torch.dtype,
    rounding: str,
    smooth: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    for rows in _pieces(x):
        for slot, experts in enumerate(ids[rows].mT):
            known = (experts >= 0) & (experts < len(smooth))
            values = torch.zeros(x[rows].shape, dtype=torch.float32)
            values[known] = x[rows][known].float() * smooth[experts[known]]
            out[0][slot, rows], out[1][slot, rows, None] = quantize(values, dtype, None, rounding)


def _pieces(x: torch.Tensor) -> list[slice]:
    step = max(1, CPU_PIECE // max(x.shape[1], 1))
    return [slice(first, first + step) for first in range(0, len(x), step)]
