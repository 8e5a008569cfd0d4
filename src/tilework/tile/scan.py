"""Scans over a block."""

import triton
import triton.language as tl


@triton.jit
def exclusive_sum(values: tl.tensor) -> tl.tensor:
    """For each place along the first axis, the sum of those before it."""
    return tl.cumsum(values, 0) - values


@triton.jit
def rank_among_equals(keys: tl.tensor) -> tl.tensor:
    """For each key, how many equal keys come before it. All pairs are compared, so keep `keys` short."""
    place = tl.arange(0, keys.shape[0])
    earlier_equal = (keys[:, None] == keys[None, :]) & (place[:, None] < place[None, :])
    return tl.sum(earlier_equal.to(tl.int32), 0)
