"""Scans over a block."""

import triton
import triton.language as tl

from tilework.tile.math import maximum


@triton.jit
def exclusive_sum(values: tl.tensor) -> tl.tensor:
    """For each place along the first axis, the sum of those before it."""
    return tl.cumsum(values, 0) - values


@triton.jit
def running_max(values: tl.tensor) -> tl.tensor:
    """For each place along the first axis, the largest value up to it."""
    return tl.associative_scan(values, 0, maximum)


@triton.jit
def one_to_a_lane(values: tl.tensor) -> tl.tensor:
    """The same vector, dealt out anew through shared memory.

    The compiler would keep the layout of whatever the values came from, and work on each of its copies.
    Triton 3.6 even counts the copies in a histogram, where a lane holds several.
    """
    return tl.gather(values, tl.arange(0, values.shape[0]), 0)


@triton.jit
def rank_among_equals(keys: tl.tensor) -> tl.tensor:
    """For each key, how many equal keys come before it. All pairs are compared, so keep `keys` short."""
    place = tl.arange(0, keys.shape[0])
    keys = one_to_a_lane(keys)  # or each lane would load all of them from global memory
    earlier_equal = (keys[:, None] == keys[None, :]) & (place[:, None] < place[None, :])
    return tl.sum(earlier_equal.to(tl.int32), 0)
