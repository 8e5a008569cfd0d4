"""The Policies of the layer's steps."""

from dataclasses import dataclass

from tilework.moe.problem import LayerProblem, LogitsProblem
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.quant.policy import QuantPolicy
from tilework.ops.routing.policy import RoutingPolicy
from tilework.ops.sorting.policy import SortingPolicy
from tilework.runtime.checks import check_integer, check_type
from tilework.runtime.gpu import Gpu
from tilework.runtime.policy import Policy


@dataclass(frozen=True)
class MoePolicy(Policy):
    """A Policy for each step. Top-k and the sort share a kernel if `routing.rows * k == sorting.chunk`."""

    routing: RoutingPolicy | None  # None for `fused_moe`, which is given its routes
    sorting: SortingPolicy | None  # None for one token, whose routes need no sort
    gate_up: GemmPolicy
    down: GemmPolicy
    scatter: bool = True  # the second product scatters its rows; otherwise the final sum gathers them
    shared_gate_up: GemmPolicy | None = None  # None leaves the choice to the GEMM
    shared_down: GemmPolicy | None = None
    quantize_tokens: QuantPolicy | None = None  # if the experts' inputs are quantised
    quantize_activations: QuantPolicy | None = None
    read_ahead: int = 0  # bytes of `down` that the first product prefetches into L2 as it ends
    # Without a sort, the second product also quantises its inputs and sums the routes, if its Policy is
    # "swapped" and "direct", and its weights have 8 bits or more.
    sums_in_down: bool = False

    def check(self) -> None:
        check_type("routing", self.routing, RoutingPolicy, optional=True)
        check_type("sorting", self.sorting, SortingPolicy, optional=True)
        check_type("gate_up", self.gate_up, GemmPolicy)
        check_type("down", self.down, GemmPolicy)
        check_type("scatter", self.scatter, bool)
        check_type("shared_gate_up", self.shared_gate_up, GemmPolicy, optional=True)
        check_type("shared_down", self.shared_down, GemmPolicy, optional=True)
        check_type("quantize_tokens", self.quantize_tokens, QuantPolicy, optional=True)
        check_type("quantize_activations", self.quantize_activations, QuantPolicy, optional=True)
        check_integer("read_ahead", self.read_ahead, 0, 2**30)
        check_type("sums_in_down", self.sums_in_down, bool)
        if self.gate_up.tile_m != self.down.tile_m:
            raise ValueError(
                f"tile_m is {self.gate_up.tile_m} in gate_up and {self.down.tile_m} in down; "
                "they share one table of tiles, so make them equal."
            )

    def check_against(self, problem: LayerProblem, gpu: Gpu) -> None:
        if isinstance(problem, LogitsProblem) and self.routing is None:
            raise ValueError("policy.routing is None, but moe_layer routes; take a Policy from tw.explain.")
        if self.sorting is None and not can_skip_sort(problem):
            raise ValueError("policy.sorting is None, but this call needs its routes sorted; give it one.")
        if self.read_ahead and gpu.capability < 90:
            raise ValueError(f"policy asks for read_ahead, which {gpu.name} lacks; use read_ahead=0.")


def can_skip_sort(problem: LayerProblem) -> bool:
    """One token's routes rarely share an expert, so each can be its own tile, unless ids are remapped."""
    sort = problem.sort
    is_direct = sort.enabled is None and sort.renumber is None and sort.ids.strides[1] == 1
    return problem.tokens == 1 and is_direct and not problem.experts.gate_up.has_inputs_by_expert
