"""Compute a span's scale from its absmax, and store its codes. A span is the columns that share a scale."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.formats.eight_bits import SMALLEST_SCALE
from tilework.ops.quant.partitioner import Rows
from tilework.tile.math import divide_many
from tilework.tile.window import Stack, addresses_in

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
# The rounding trick: adding this to a small float leaves the nearest integer in the low mantissa bits.
_MAGIC = tl.constexpr(1.5 * 2**23)


class Target(NamedTuple):
    codes: Stack  # one matrix for each top-k slot
    scales: Stack
    largest_code: tl.constexpr
    truncates: bool  # round int8 towards zero, as CK does


@triton.jit
def scale_of(absmax: tl.tensor, target: Target) -> tl.tensor:
    """absmax / largest_code; but 1 for a span of zeros, and NaN for one that holds NaN or infinity."""
    scale = tl.maximum(tl.div_rn(absmax, target.largest_code), _SMALLEST_SCALE)
    return tl.where(absmax < float("inf"), tl.where(absmax == 0, 1.0, scale), float("nan"))


@triton.jit
def store_codes(
    target: Target, rows: Rows, columns: tl.tensor, live: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> None:
    """Store values / scale, unclamped: no quotient is large enough to round past the largest code."""
    codes = tl.where(scale > 0, divide_many(values, scale), 0.0)
    if target.codes.pointer.dtype.element_ty == tl.int8:
        codes = codes.to(tl.int32) if target.truncates else (codes + _MAGIC).to(tl.int32, bitcast=True)
    codes = codes.to(target.codes.pointer.dtype.element_ty)
    tl.store(addresses_in(target.codes, rows.slot, rows.row, columns), codes, rows.writes & live)


@triton.jit
def store_scales(target: Target, rows: Rows, group: tl.tensor, scale: tl.tensor) -> None:
    tl.store(addresses_in(target.scales, rows.slot, rows.row, group), scale, rows.writes)
