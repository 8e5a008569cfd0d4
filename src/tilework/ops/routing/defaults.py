"""The rules that choose a RoutingPolicy. They were measured on an H100, with `tools/sweep_routing.py`."""

from tilework.ops.routing.policy import RoutingPolicy
from tilework.ops.routing.problem import RoutingProblem
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import clamp, power_of_two

# Up to here a lane holds 16 logits, and a round of top-k is quicker than the barriers that a block needs.
_LONGEST_WARP_ROW = 512


def choose_routing_policy(problem: RoutingProblem, gpu: Gpu) -> RoutingPolicy:
    width = power_of_two(problem.experts)
    if width > _LONGEST_WARP_ROW:
        return RoutingPolicy("block_per_row", rows=1, warps=clamp(width // (8 * gpu.lanes), 1, 8))
    return RoutingPolicy("warp_per_row", rows=4 * _rows_in_warp(problem, gpu), warps=4)


def _rows_in_warp(problem: RoutingProblem, gpu: Gpu) -> int:
    """Short rows share a warp, so that each lane has four logits."""
    return max(1, 4 * gpu.lanes // power_of_two(max(problem.experts, 4)))
