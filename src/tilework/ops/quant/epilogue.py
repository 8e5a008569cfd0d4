"""Compute a span's scale from its absmax, and store its codes. A span is the columns that share a scale."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilework.formats.eight_bits import LARGEST_CODES, SMALLEST_SCALE
from tilework.ops.quant.partitioner import Rows
from tilework.tile.math import divide_many
from tilework.tile.window import Stack, addresses_in

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_INT8, _E4M3, _FNUZ = (
    tl.constexpr(LARGEST_CODES[each]) for each in (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
)
# The rounding trick: adding this to a small float leaves the nearest integer in the low mantissa bits.
_MAGIC = tl.constexpr(1.5 * 2**23)


class Target(NamedTuple):
    codes: Stack  # one matrix for each top-k slot
    scales: Stack
    truncates: bool  # round int8 towards zero, as CK does


@triton.jit
def scale_of(magnitudes: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """For each row of `magnitude_bits`, absmax over the largest code; but 1 for a span of zeros, and NaN for
    one that holds NaN or infinity."""
    absmax = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    LARGEST: tl.constexpr = _INT8 if CODE.is_int() else _E4M3 if CODE.is_fp8e4nv() else _FNUZ
    scale = tl.maximum(tl.div_rn(absmax, LARGEST), _SMALLEST_SCALE)
    return tl.where(absmax < float("inf"), tl.where(absmax == 0, 1.0, scale), float("nan"))


@triton.jit
def codes_of(values: tl.tensor, scale: tl.tensor, CODE: tl.constexpr, TRUNCATES: tl.constexpr) -> tl.tensor:
    """values / scale, unclamped: no quotient is large enough to round past the largest code."""
    codes = tl.where(scale > 0, divide_many(values, scale), 0.0)
    if CODE.is_int():
        codes = codes.to(tl.int32) if TRUNCATES else (codes + _MAGIC).to(tl.int32, bitcast=True)
    return codes.to(CODE)


@triton.jit
def store_codes(
    target: Target, rows: Rows, columns: tl.tensor, live: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> None:
    codes = codes_of(values, scale, target.codes.pointer.dtype.element_ty, target.truncates)
    tl.store(addresses_in(target.codes, rows.slot, rows.row, columns), codes, rows.writes & live)


@triton.jit
def store_scales(target: Target, rows: Rows, group: tl.tensor, scale: tl.tensor) -> None:
    tl.store(addresses_in(target.scales, rows.slot, rows.row, group), scale, rows.writes)
