"""`fused_moe` and `moe_layer`."""

from collections.abc import Sequence
from typing import Any

import torch

from tilework.moe.backward.rules import layer_gradients
from tilework.moe.defaults import choose_moe_policy
from tilework.moe.experts import Experts
from tilework.moe.plan import layer_launches
from tilework.moe.policy import MoePolicy
from tilework.moe.problem import GivenRoutesProblem, LogitsProblem
from tilework.moe.twin import fused_moe_on_cpu, moe_layer_on_cpu
from tilework.moe.weights import ExpertWeights
from tilework.ops.routing.api import routing_fields
from tilework.runtime.checks import check_shape, check_type
from tilework.runtime.gradients import Rule, autocast_dtype, wants_gradients
from tilework.runtime.operator import Operator
from tilework.runtime.rows import as_rows, as_vector


def fused_moe(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    *,
    expert_mask: torch.Tensor | None = None,
    shared: Experts | None = None,
    batch_invariant: bool = False,
    fast_sums: bool = False,
    policy: MoePolicy | None = None,
) -> torch.Tensor:
    """For each token of `x` [..., hidden], sum `weights[slot] * expert[ids[slot]](token)` over its slots.

    `weights` and `ids` are [..., k]. An id out of range is skipped, and a repeated one counts each time.

    With `expert_mask`, ids count all of its experts, `experts` holds the enabled ones in order, and routes to
    the others are skipped. Every token also visits each of the `shared` experts, with weight 1.

    With `batch_invariant`, a token's bits depend neither on its neighbours nor on their number.

    `fast_sums` leaves a large batch's fp8 sums in the tensor cores, as vLLM does. That is a little faster,
    but long sums of one sign come out low: by 43% at hidden 7168 and intermediate 14336 on an H100.
    """
    traced = _traced(experts, shared, x, weights)
    return _like(x, _run(x, *traced, weights, ids, expert_mask, None, batch_invariant, fast_sums, policy)[0])


def run_experts(
    x: torch.Tensor,
    experts: ExpertWeights,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_mask: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
) -> Sequence[torch.Tensor]:
    """`fused_moe` for experts that live in someone else's module. With a derivative, it also returns what
    `expert_gradients` needs."""
    out, *kept = _run(x, experts, None, weights, ids, expert_mask, expert_map, False, False, None)
    return _like(x, out), *kept


def _run(
    x: torch.Tensor,
    experts: ExpertWeights,
    shared: ExpertWeights | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_mask: torch.Tensor | None,
    expert_map: torch.Tensor | None,
    batch_invariant: bool,
    fast_sums: bool,
    policy: MoePolicy | None,
) -> Sequence[torch.Tensor]:
    arguments = _layer_arguments(x, experts, shared, expert_mask, batch_invariant, fast_sums)
    routes = as_rows("weights", weights).contiguous(), as_rows("ids", ids)
    if not x.ndim == ids.ndim == weights.ndim == 2:  # the operator would report the merged shapes
        check_shape("ids", ids, (*x.shape[:-1], "k"))
        check_shape("weights", weights, ids.shape)
    return FUSED_MOE(*arguments, *routes, as_vector("expert_map", expert_map), policy=policy)


def moe_layer(
    x: torch.Tensor,
    logits: torch.Tensor,
    experts: Experts,
    k: int,
    *,
    score: str = "softmax",
    renormalize: bool = False,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    scale: float = 1.0,
    expert_mask: torch.Tensor | None = None,
    shared: Experts | None = None,
    batch_invariant: bool = False,
    fast_sums: bool = False,
    policy: MoePolicy | None = None,
) -> torch.Tensor:
    """`fused_moe(x, experts, *route(logits, k, ...))`, with the routing fused into the sort."""
    traced = _traced(experts, shared, x, logits)
    routing = routing_fields(logits, k, score, renormalize, bias, groups, keep_groups, scale)
    arguments = (*_layer_arguments(x, *traced, expert_mask, batch_invariant, fast_sums), *routing)
    if x.ndim != 2 or logits.ndim != 2:  # the operator would report the merged shapes
        count = traced[0].sizes[0] if expert_mask is None else expert_mask.numel()
        check_shape("logits", logits, (*x.shape[:-1], "experts" if x.ndim == 2 else count))
    return _like(x, MOE_LAYER(*arguments, policy=policy)[0])


def _traced(
    experts: Experts, shared: Experts | None, x: torch.Tensor, routing: torch.Tensor
) -> tuple[ExpertWeights, ExpertWeights | None]:
    """With derivatives, if autograd is recording and there can be a backward pass."""
    check_type("experts", experts, Experts)
    if shared is not None:
        check_type("shared", shared, Experts, optional=True)
    routed = experts.traced()
    if shared is None or not len(shared.down):
        return experts.with_derivative(routed) if _trains(routed, x, routing) else routed, None
    common = shared.traced()
    if _trains(routed, x, routing) or _trains(common):
        both = experts.with_derivative(routed), shared.with_derivative(common)
        return both if all(each.derivative for each in both) else (routed, common)
    return routed, common


def _trains(experts: ExpertWeights, *inputs: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and wants_gradients(*inputs, *experts.trained.values())


def _like(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return rows if x.ndim == 2 else rows.view(x.shape)


def _layer_arguments(
    x: torch.Tensor,
    experts: ExpertWeights,
    shared: ExpertWeights | None,
    expert_mask: torch.Tensor | None,
    batch_invariant: bool,
    fast_sums: bool,
) -> tuple[Any, ...]:
    """A LayerProblem's fields."""
    if not type(batch_invariant) is type(fast_sums) is bool:
        check_type("batch_invariant", batch_invariant, bool)
        check_type("fast_sums", fast_sums, bool)
    rows = as_rows("x", x)
    if x.ndim != 2 and len(experts.sizes) == 3:  # the operator would report the merged shape
        check_shape("x", x, (*x.shape[:-1], experts.sizes[1]))
    if lower := autocast_dtype(x):
        rows, experts = rows.to(lower) if x.is_floating_point() else rows, experts.cast(lower)
        shared = None if shared is None else shared.cast(lower)
    return rows, experts, shared, as_vector("expert_mask", expert_mask), batch_invariant, fast_sums


_GRADIENTS = Rule(layer_gradients, results=1)
# Programs saved by `torch.export` name an overload's arguments. Other fields need another: see exported.py.
FUSED_MOE, MOE_LAYER = (
    Operator(name, problem, MoePolicy, choose_moe_policy, layer_launches, twin, _GRADIENTS, overload="v2")
    for name, problem, twin in (
        ("fused_moe", GivenRoutesProblem, fused_moe_on_cpu),
        ("moe_layer", LogitsProblem, moe_layer_on_cpu),
    )
)
