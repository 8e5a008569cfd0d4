"""What the layer computes."""

from dataclasses import dataclass

import torch

from tilework.moe.weights import ExpertWeights
from tilework.ops.routing.problem import RoutingProblem
from tilework.ops.sorting.problem import Sort
from tilework.pointwise import Program
from tilework.runtime.buffer import Buffer
from tilework.runtime.checks import FLOATS, check_dtype, check_range, check_shape
from tilework.runtime.limits import MOST_EXPERTS
from tilework.runtime.problem import Problem, result


@dataclass(frozen=True)
class LayerProblem(Problem):
    """What `fused_moe` and `moe_layer` have in common."""

    x: Buffer  # [tokens, hidden]
    experts: ExpertWeights
    shared: ExpertWeights | None
    expert_mask: Buffer | None
    batch_invariant: bool
    fast_sums: bool

    by_token = ("x", "logits", "weights", "ids")

    def __post_init__(self) -> None:
        for name, experts in (("experts", self.experts), ("shared", self.shared)):
            if experts is not None:
                experts.check()
                Program.parse(experts.activation).check_one_result(f"{name}.activation")
        _, hidden, _ = self.experts.sizes
        check_shape("x", self.x, ("tokens", hidden))
        check_dtype("x", self.x.dtype, self.experts.input_dtypes)
        if self.shared is not None:  # x suits the routed experts, so it is not the one to change
            check_shape("shared.down", self.shared.down.weight, ("experts", hidden, "intermediate"))
            if self.shared.gate_up.order is not None:
                raise ValueError("shared has a gate_up_order, which only routed experts can have.")
            if self.x.dtype not in self.shared.input_dtypes:
                check_dtype("shared", self.shared.input_dtypes[0], [self.x.dtype])
        if self.expert_mask is not None:
            check_shape("expert_mask", self.expert_mask, ("experts",))
            check_range("The number of experts in expert_mask", self.all_experts, self.held, MOST_EXPERTS)
        self.check_routes()

    def check_routes(self) -> None:
        raise NotImplementedError

    @property
    def sort(self) -> Sort:
        raise NotImplementedError

    @property
    def route_weights(self) -> Buffer:
        """[tokens, k], contiguous."""
        raise NotImplementedError

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def held(self) -> int:
        """The number of experts whose weights are here."""
        return self.experts.sizes[0]

    @property
    def all_experts(self) -> int:
        """The number of experts that routes choose from, including those held elsewhere."""
        return self.held if self.expert_mask is None else self.expert_mask.numel

    def results(self) -> tuple[Buffer, ...]:
        return (result(0, self.x.shape, self.x.dtype), *self.kept)

    @property
    def kept(self) -> tuple[Buffer, ...]:
        """The activation's arguments, saved for a backward pass: of routed, then of shared experts."""
        if not self.experts.derivative:
            return ()
        shapes = [(self.tokens * self.slots, self.experts.gate_up.weight.shape[1])]
        if self.shared is not None:
            shapes.append((self.tokens * self.shared.sizes[0], self.shared.gate_up.weight.shape[1]))
        return tuple(result(place, shape, self.x.dtype) for place, shape in enumerate(shapes, 1))

    @property
    def slots(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True)
class GivenRoutesProblem(LayerProblem):
    weights: Buffer
    ids: Buffer
    expert_map: Buffer | None  # vLLM's way to mask: each id's place in the weights, or -1

    def check_routes(self) -> None:
        check_shape("ids", self.sort.ids, (self.tokens, "k"))
        check_shape("weights", self.weights, self.ids.shape)
        check_dtype("weights", self.weights.dtype, FLOATS)
        tokens, k = self.weights.shape
        token_stride, slot_stride = self.weights.strides
        if self.weights.numel and ((k > 1 and slot_stride != 1) or (tokens > 1 and token_stride != k)):
            raise ValueError(
                "weights is not contiguous; tw.fused_moe takes any strides, its operator does not."
            )

    @property
    def sort(self) -> Sort:
        return Sort(self.ids, max(self.all_experts, 1), self.expert_mask, renumber=self.expert_map)

    @property
    def route_weights(self) -> Buffer:
        return self.weights

    @property
    def slots(self) -> int:
        return self.ids.shape[1]


@dataclass(frozen=True)
class LogitsProblem(LayerProblem):
    logits: Buffer
    k: int
    score: str
    renormalize: bool
    bias: Buffer | None
    groups: int
    keep_groups: int
    scale: float

    def check_routes(self) -> None:
        check_shape("logits", self.routing.logits, (self.tokens, self.all_experts))
        check_shape("ids", self.sort.ids, (self.tokens, self.k))  # making the Sort checks the mask

    @property
    def routing(self) -> RoutingProblem:
        rule = (self.score, self.renormalize, self.bias, self.groups, self.keep_groups, self.scale)
        return RoutingProblem(self._routes, self.logits, self.k, *rule)

    @property
    def sort(self) -> Sort:
        return Sort(self.routing.out[1], self.all_experts, self.expert_mask)

    @property
    def route_weights(self) -> Buffer:
        return self._routes[0]

    @property
    def slots(self) -> int:
        return self.k

    def results(self) -> tuple[Buffer, ...]:
        return super().results() + (self._routes if self.experts.derivative else ())

    @property
    def _routes(self) -> tuple[Buffer, Buffer]:
        """Weights and ids. They are workspace, unless a backward pass needs them."""
        shape, place = (self.tokens, self.k), 1 + len(self.kept)
        if self.experts.derivative:
            return result(place, shape, torch.float32), result(place + 1, shape, torch.int32)
        return Buffer.dense("weights", shape, torch.float32), Buffer.dense("ids", shape, torch.int32)
