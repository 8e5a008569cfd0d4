"""How rows of logits are shared among blocks and warps."""

from dataclasses import dataclass

from tilework.ops.routing.problem import RoutingProblem
from tilework.runtime.checks import check_choice, check_power_of_two
from tilework.runtime.gpu import Gpu
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import clamp, power_of_two

# Up to here a lane holds 16 logits, and a round of top-k is quicker than the barriers that a block needs.
_LONGEST_WARP_ROW = 512


@dataclass(frozen=True)
class RoutingPolicy(Policy):
    pipeline: str  # "warp_per_row" or "block_per_row"
    rows: int  # tokens in a block
    warps: int

    def check(self) -> None:
        check_choice("pipeline", self.pipeline, ("warp_per_row", "block_per_row"))
        check_power_of_two("rows", self.rows, 1, 512)
        check_power_of_two("warps", self.warps, 1, 16)


def choose_routing_policy(problem: RoutingProblem, gpu: Gpu) -> RoutingPolicy:
    width = power_of_two(problem.experts)
    if width > _LONGEST_WARP_ROW:
        return RoutingPolicy("block_per_row", rows=1, warps=clamp(width // (8 * gpu.lanes), 1, 8))
    return RoutingPolicy("warp_per_row", rows=4 * rows_in_warp(problem, gpu), warps=4)


def rows_in_warp(problem: RoutingProblem, gpu: Gpu) -> int:
    """Short rows share a warp, so that each lane has four logits."""
    return max(1, 4 * gpu.lanes // power_of_two(max(problem.experts, 4)))
