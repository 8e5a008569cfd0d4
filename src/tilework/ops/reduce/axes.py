"""See any strided tensor as rows of elements, without moving it.

The kept dimensions are flattened into a row number and the reduced ones into a position, each with its
smallest stride innermost. Neighbours that one stride can step through merge, so that for N, H and W of an
NHWC tensor a position is simply multiplied by C. Otherwise a position is divided into its coordinates.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tilework.ops.reduce.problem import ReduceProblem


class Flattened(NamedTuple):
    sizes: tuple[int, ...]  # innermost first
    strides: tuple[tuple[int, ...], ...]  # those of x, and then of whatever else follows these axes


def kept_axes(problem: ReduceProblem) -> Flattened:
    """The outputs follow these."""
    outputs = [
        dict(zip(range(problem.x.ndim) if problem.keepdim else problem.kept, output.strides, strict=True))
        for output in problem.outputs
    ]
    return _flatten(problem, problem.kept, outputs)


def reduced_axes(problem: ReduceProblem) -> Flattened:
    """The index follows these, if a reduction reads it."""
    sizes = [problem.x.shape[dim] for dim in problem.dims]
    index = {dim: math.prod(sizes[place + 1 :]) for place, dim in enumerate(problem.dims)}
    return _flatten(problem, problem.dims, [index] if any(problem.fused.indexed) else [])


def runs_along_rows(kept: Flattened, reduced: Flattened) -> bool:
    """Whether neighbours in memory belong to one row."""
    return _pace(reduced.sizes[0], reduced.strides[0][0]) <= _pace(kept.sizes[0], kept.strides[0][0])


def _pace(size: int, stride: int) -> tuple[bool, bool, int]:
    """Broadcast axes go outside, where they break no run of addresses."""
    return size <= 1, stride == 0, stride


def _flatten(problem: ReduceProblem, dims: Sequence[int], followers: list[dict[int, int]]) -> Flattened:
    x = problem.x
    sizes: list[int] = []
    steps: list[tuple[int, ...]] = []
    for dim in sorted(dims, key=lambda dim: _pace(x.shape[dim], x.strides[dim])):
        strides = (x.strides[dim], *(follower[dim] for follower in followers))
        if x.shape[dim] == 1:
            continue
        if steps and strides == tuple(step * sizes[-1] for step in steps[-1]):
            sizes[-1] *= x.shape[dim]
        else:
            sizes.append(x.shape[dim])
            steps.append(strides)
    return Flattened(tuple(sizes or [1]), tuple(zip(*steps or [(0,) * (1 + len(followers))], strict=True)))


@triton.jit
def offsets_of(flat: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """The compiler sees runs of addresses through the division, where a vector's length divides the size."""
    offsets = tl.zeros(flat.shape, tl.int64)
    for axis in tl.static_range(len(sizes) - 1):
        offsets += (flat % sizes[axis]).to(tl.int64) * strides[axis]
        flat //= sizes[axis]
    return offsets + flat.to(tl.int64) * strides[len(sizes) - 1]
