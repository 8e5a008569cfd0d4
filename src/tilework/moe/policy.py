"""The Policies of the layer's steps."""

from dataclasses import dataclass

from tilework.moe.problem import LayerProblem, LogitsProblem
from tilework.moe.products import down_step, gate_up_step, shared_steps
from tilework.ops.gemm.defaults import choose_gemm_policy, tile_height
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.quant.policy import QuantPolicy, choose_quant_policy
from tilework.ops.routing.policy import RoutingPolicy, choose_routing_policy
from tilework.ops.routing.problem import RoutingProblem
from tilework.ops.sorting.policy import SortingPolicy, choose_sorting_policy, policy_for_counted_chunks
from tilework.runtime.checks import check_type
from tilework.runtime.gpu import Gpu
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import clamp, power_of_two

# Ranking compares all pairs of a chunk's routes, which stays under a microsecond up to here.
_FUSED_CHUNK = 128
_MOST_COUNTS_A_ROUTE = 8  # each chunk has a histogram, so short chunks of many experts would waste memory


@dataclass(frozen=True)
class MoePolicy(Policy):
    """Routing fuses with the sort when its block's routes are the sort's chunk."""

    routing: RoutingPolicy | None  # None for `fused_moe`, which is given its routes
    sorting: SortingPolicy
    gate_up: GemmPolicy
    down: GemmPolicy
    scatter: bool = True  # the second product scatters its rows; otherwise the final sum gathers them
    shared_gate_up: GemmPolicy | None = None  # None leaves the choice to the GEMM
    shared_down: GemmPolicy | None = None
    quantize_tokens: QuantPolicy | None = None  # for 8-bit experts
    quantize_activations: QuantPolicy | None = None

    def check(self) -> None:
        check_type("routing", self.routing, RoutingPolicy, optional=True)
        check_type("sorting", self.sorting, SortingPolicy)
        check_type("gate_up", self.gate_up, GemmPolicy)
        check_type("down", self.down, GemmPolicy)
        check_type("scatter", self.scatter, bool)
        check_type("shared_gate_up", self.shared_gate_up, GemmPolicy, optional=True)
        check_type("shared_down", self.shared_down, GemmPolicy, optional=True)
        check_type("quantize_tokens", self.quantize_tokens, QuantPolicy, optional=True)
        check_type("quantize_activations", self.quantize_activations, QuantPolicy, optional=True)
        if self.gate_up.tile_m != self.down.tile_m:
            raise ValueError(
                f"tile_m is {self.gate_up.tile_m} in gate_up and {self.down.tile_m} in down; "
                "they share one table of tiles, so make them equal."
            )


def choose_moe_policy(problem: LayerProblem, gpu: Gpu) -> MoePolicy:
    sort = problem.sort
    routing, sorting = None, choose_sorting_policy(sort, gpu)
    if isinstance(problem, LogitsProblem):
        routing = _choose_fused_routing(problem.routing, gpu)
        chunk = routing.rows * problem.k
        if chunk <= _FUSED_CHUNK and (problem.tokens <= 16 or sort.bins <= _MOST_COUNTS_A_ROUTE * chunk):
            sorting = policy_for_counted_chunks(sort, chunk)
        else:
            routing = choose_routing_policy(problem.routing, gpu)
    among = sort.experts if sort.renumber is None else sort.renumber.numel
    tile_m = tile_height(sort.routes, among, problem.down.dtype, most=problem.tokens)
    steps = gate_up_step(problem), down_step(problem, scatter=False)
    gate_up, down = (choose_gemm_policy(step.product, gpu, tile_m) for step in steps)
    scatter = down.pipeline != "hopper"  # which stores by the copy engine, and that cannot scatter
    shared = [choose_gemm_policy(step.product, gpu) for pair in shared_steps(problem)[:1] for step in pair]
    shared_gate_up, shared_down = shared or (None, None)
    tokens, activations = (work and choose_quant_policy(work, gpu) for work, _ in steps)
    return MoePolicy(
        routing, sorting, gate_up, down, scatter, shared_gate_up, shared_down, tokens, activations
    )


def _choose_fused_routing(routing: RoutingProblem, gpu: Gpu) -> RoutingPolicy:
    """As many rows as fill a chunk and still leave each lane few logits."""
    pipeline = choose_routing_policy(routing, gpu).pipeline
    width = power_of_two(routing.experts)
    rows = max(1, min(_FUSED_CHUNK // power_of_two(routing.k), 8192 // width))
    # Three size classes, so that a few tokens do not pay for a full block.
    rows = min(rows, 1 if routing.tokens == 1 else 16 if routing.tokens <= 16 else rows)
    warps = clamp(rows * width // 128, 1 if rows == 1 else 4, 8)
    if pipeline == "warp_per_row":
        warps = min(warps, rows)
    return RoutingPolicy(pipeline, rows, warps)
