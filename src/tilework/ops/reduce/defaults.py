"""The rules that choose a ReducePolicy. They were measured on an H100, with `tools/sweep_reduce.py`."""

from tilework.ops.reduce.axes import kept_axes, reduced_axes, runs_along_rows
from tilework.ops.reduce.policy import MOST_SPLITS, ReducePolicy
from tilework.ops.reduce.problem import ReduceProblem
from tilework.runtime.buffer import VECTOR_BYTES
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import ceil_div, clamp, power_of_two

# Memory was busiest with eight warps on each processor, each lane having two vectors of a tile
# and four tiles on the way. More warps only made more totals to merge.
_WARPS_PER_PROCESSOR, _VECTORS_IN_LANE, _STAGES = 8, 2, 5
_RUN_BYTES = 128  # across rows, a tile reads whole cache lines
_LEAST_SHARE_BYTES = 2**15  # a block that reads less gains less than the merge's launch costs
_INPUT_PER_WORKSPACE = 64


def choose_reduce_policy(problem: ReduceProblem, gpu: Gpu) -> ReducePolicy:
    size, total_bytes = problem.x.dtype.itemsize, problem.fused.total_bytes
    fit_registers = 256 // power_of_two(total_bytes)  # each element of a lane has a total of its own
    in_lane = clamp(fit_registers, 1, _VECTORS_IN_LANE * min(VECTOR_BYTES // size, 8))
    most_warps = 4 if runs_along_rows(kept_axes(problem), reduced_axes(problem)) else 2
    rows, width = _tile(problem, most_warps * gpu.lanes * in_lane)
    warps = clamp(rows * width // (gpu.lanes * in_lane), 1, most_warps)
    stages = _STAGES if problem.count >= (_STAGES - 1) * width else 1
    row_bytes = problem.count * size
    splits = min(
        _WARPS_PER_PROCESSOR // warps * gpu.processors // max(ceil_div(problem.rows, rows), 1),
        rows * row_bytes // _LEAST_SHARE_BYTES,
        row_bytes // (_INPUT_PER_WORKSPACE * total_bytes),
    )
    return ReducePolicy(rows, width, warps, stages, clamp(splits, 1, MOST_SPLITS))


def _tile(problem: ReduceProblem, places: int) -> tuple[int, int]:
    """Follow memory as far as it runs, and spend what is left on the other side."""
    kept, reduced = kept_axes(problem), reduced_axes(problem)
    rows, count = power_of_two(problem.rows), power_of_two(problem.count)
    if runs_along_rows(kept, reduced):
        rows = min(rows, places // min(power_of_two(reduced.sizes[0]), places))
        return rows, min(count, places // rows)
    run = min(power_of_two(kept.sizes[0]), _RUN_BYTES // problem.x.dtype.itemsize, places)
    count = min(count, places // run)
    return min(rows, places // count), count
