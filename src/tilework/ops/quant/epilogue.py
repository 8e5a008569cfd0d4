"""From a span's peak to its scale, and from its values to codes."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.ops.quant.partitioner import Rows
from tilework.ops.quant.problem import SMALLEST_SCALE
from tilework.tile.math import divide_many
from tilework.tile.window import Stack, addresses_in

_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # added to a small float, it leaves the nearest integer in the low bits


class Target(NamedTuple):
    codes: Stack  # a matrix for each slot
    scales: Stack
    largest_code: tl.constexpr
    truncates: bool


@triton.jit
def scale_of(peak: tl.tensor, target: Target) -> tl.tensor:
    """1 for a span of zeros, and NaN for one that is not finite."""
    scale = tl.maximum(tl.div_rn(peak, target.largest_code), _SMALLEST_SCALE)
    return tl.where(peak < float("inf"), tl.where(peak == 0, 1.0, scale), float("nan"))


@triton.jit
def store_codes(
    target: Target, rows: Rows, columns: tl.tensor, live: tl.tensor, values: tl.tensor, scale: tl.tensor
) -> None:
    """No quotient passes the largest code by enough to round beyond it, so none is clamped."""
    codes = tl.where(scale > 0, divide_many(values, scale), 0.0)
    if target.codes.pointer.dtype.element_ty == tl.int8:
        codes = codes.to(tl.int32) if target.truncates else (codes + _ROUNDER).to(tl.int32, bitcast=True)
    codes = codes.to(target.codes.pointer.dtype.element_ty)
    tl.store(addresses_in(target.codes, rows.slot, rows.row, columns), codes, rows.writes & live)


@triton.jit
def store_scales(target: Target, rows: Rows, group: tl.tensor, scale: tl.tensor) -> None:
    tl.store(addresses_in(target.scales, rows.slot, rows.row, group), scale, rows.writes)
