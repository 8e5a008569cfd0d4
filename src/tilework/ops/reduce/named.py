"""The reductions that have names. They are written as a caller would write them."""

from collections.abc import Callable
from dataclasses import replace

import torch

from tilework.ops.reduce.reduction import Reduction

Parts = tuple[torch.Tensor, ...]

NAMES = (
    *("sum", "mean", "prod", "sumsq", "norm", "rms", "max", "min", "absmax"),
    *("var", "std", "logsumexp", "argmax", "argmin"),
)
NEED_AN_ELEMENT = ("max", "min", "absmax", "argmax", "argmin")


def named_reductions(dtype: torch.dtype, correction: float, index_dtype: torch.dtype) -> dict[str, Reduction]:
    lowest, highest = -torch.inf, torch.inf
    if not dtype.is_floating_point:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max

    def variance(moments: Parts, count: torch.Tensor) -> torch.Tensor:
        return moments[3] / (count - correction).clamp(min=0)

    total = Reduction(torch.add, 0)
    squares = Reduction(torch.add, 0, map=lambda x: (x if x.is_floating_point() else x.float()).square())
    moments = Reduction(
        _add_sample,
        (0.0, 0.0 if dtype.is_floating_point else 0, 0.0, 0.0),
        _widened,
        variance,
        _merge_moments,
    )
    return {
        "sum": total,
        "mean": replace(total, finish=_mean),
        "prod": Reduction(torch.mul, 1),
        "sumsq": replace(total, map=torch.square),
        "norm": replace(squares, finish=lambda total, count: total.sqrt()),
        "rms": replace(squares, finish=lambda total, count: _mean(total, count).sqrt()),
        "max": Reduction(torch.maximum, lowest),
        "min": Reduction(torch.minimum, highest),
        "absmax": Reduction(torch.maximum, 0, map=torch.abs),
        "var": moments,
        "std": replace(moments, finish=lambda moments, count: variance(moments, count).sqrt()),
        "logsumexp": Reduction(
            _merge_exponentials,
            (-torch.inf, 0.0),
            map=lambda x: (x.float(), torch.ones_like(x, dtype=torch.float32)),
            finish=lambda total, count: total[0] + total[1].log(),
        ),
        "argmax": _place_of(torch.gt, lowest, index_dtype),
        "argmin": _place_of(torch.lt, highest, index_dtype),
    }


def _mean(total: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    mean = total.float() / count  # a count need not fit float16
    return mean.to(total.dtype) if total.is_floating_point() else mean


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.is_floating_point() else x.long()


def _difference(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """In float32. Integers of one sign are subtracted first, which is exact and cannot overflow."""
    if x.is_floating_point():
        return x - y
    return torch.where((x < 0) == (y < 0), (x - y).float(), x.float() - y.float())


def _add_sample(moments: Parts, x: torch.Tensor) -> Parts:
    """Welford's update of a count, a mean and a sum of squared distances from it.

    The mean is measured from the first element, or a large one would be rounded at every step.
    """
    count, origin, mean, spread = moments
    origin = torch.where(count == 0, x, origin)
    x = _difference(x, origin)
    distance = x - mean
    mean = mean + distance / (count + 1)
    return count + 1, origin, mean, spread + distance * (x - mean)


def _merge_moments(left: Parts, right: Parts) -> Parts:
    count, origin = left[0] + right[0], torch.where(left[0] == 0, right[1], left[1])
    distance = _difference(right[1], origin) + right[2] - left[2]
    share = right[0] / count.clamp(min=1)
    spread = left[3] + right[3] + distance * (distance * (left[0] * share))
    return count, origin, left[2] + distance * share, spread


def _merge_exponentials(left: Parts, right: Parts) -> Parts:
    """A side is its peak, and its sum of exp(x - peak). Only the lower side is rescaled."""
    scale = torch.where(left[0] == right[0], 1.0, torch.exp(-(left[0] - right[0]).abs()))  # inf - inf is NaN
    total = torch.where(left[0] > right[0], left[1] + right[1] * scale, left[1] * scale + right[1])
    return torch.maximum(left[0], right[0]), total


def _place_of(beats: Callable[..., torch.Tensor], worst: float, index_dtype: torch.dtype) -> Reduction:
    """NaN beats every number, and the lower index wins a tie."""

    def better(left: Parts, right: Parts) -> Parts:
        (x, x_index), (y, y_index) = left, right
        tied = (x == y) | (x.isnan() & y.isnan())
        keep = torch.where(tied, x_index < y_index, beats(x, y) | x.isnan())
        return torch.where(keep, x, y), torch.where(keep, x_index, y_index)

    return Reduction(
        better,
        (worst, torch.iinfo(index_dtype).max),
        map=lambda x, index: (x, index.to(index_dtype)),
        finish=lambda best, count: best[1].long(),
        indexed=True,
    )
