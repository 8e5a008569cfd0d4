"""Floats as integers that order as they do. Over a warp, an integer reduction is one instruction."""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**31))  # ranks below every float, -inf included


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """For float32 that is not NaN. Both zeros are alike."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, LOWEST_KEY - bits, bits)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, LOWEST_KEY - key, key).to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Those of abs(x), in which NaN ranks above infinity."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def with_nan_as(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Atomics order floats by their bits, so NaN wins only as the highest or the lowest pattern."""
    if x.dtype.is_floating():
        x = tl.where(x == x, x.to(tl.int32, bitcast=True), BITS).to(tl.float32, bitcast=True)
    return x
