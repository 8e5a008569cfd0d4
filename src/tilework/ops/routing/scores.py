"""From logits to scores, without underflow or NaN, on the pipeline's tiles of [passes, rows, span]."""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(3.4028234663852886e38)


@triton.jit
def log_of_sum(larger: tl.tensor, smaller: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """Of two logits' scores, which may both underflow. Softmax's divisor is the same for a whole row."""
    larger, smaller = _finite(larger), _finite(smaller)
    if SIGMOID:
        larger = tl.minimum(larger, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(larger)))
        smaller = tl.minimum(smaller, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(smaller)))
    return larger + tl.log(1.0 + tl.exp(smaller - larger))


@triton.jit
def scores_of(logits: tl.tensor, row: tl.tensor, real: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """The scores of `logits`, which are some or all of `row`."""
    if SIGMOID:
        return _scaled_sigmoid(logits, 0.0)
    else:
        row = _finite(row)
        peak = row_max(tl.where(real, row, -_LARGEST))
        return tl.exp(_finite(logits) - peak) / _row_sum(tl.where(real, tl.exp(row - peak), 0.0))


@triton.jit
def shares_of(chosen: tl.tensor, real: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """Scores over their sum. They are scaled by the largest first, since all of them may underflow."""
    chosen = _finite(chosen)
    peak = row_max(tl.where(real, chosen, -_LARGEST))
    scores = _scaled_sigmoid(chosen, tl.minimum(peak, 0.0)) if SIGMOID else tl.exp(chosen - peak)
    return scores / _row_sum(tl.where(real, scores, 0.0))


@triton.jit
def _scaled_sigmoid(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """sigmoid(x) / exp(shift)"""
    return tl.exp(tl.minimum(x, 0.0) - shift) / (1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def nan_as_lowest(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Equal infinities then share their weight, where inf - inf would make it NaN."""
    return tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)


@triton.jit
def row_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def row_min(tile: tl.tensor) -> tl.tensor:
    return tl.min(tl.min(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)
