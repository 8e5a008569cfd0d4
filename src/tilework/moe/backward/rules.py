"""The layer's gradients: from autograd's call to one planned operator, and back."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F

from tilework.moe.backward.plan import BackwardPolicy, backward_launches, choose_backward_policy
from tilework.moe.backward.problem import BackwardProblem, shaped_like
from tilework.moe.backward.twin import backward_on_cpu
from tilework.moe.weights import TRAINED, ExpertWeights
from tilework.ops.routing.gradients import logits_gradient
from tilework.ops.sorting.twin import local_numbers, renumbered
from tilework.runtime.gradients import Backward
from tilework.runtime.operator import Operator

BACKWARD = Operator(
    "moe_backward",
    BackwardProblem,
    BackwardPolicy,
    choose_backward_policy,
    backward_launches,
    backward_on_cpu,
)


def layer_gradients(call: Backward) -> dict[str, Any] | str:
    given, (upstream,) = call.arguments, call.grads
    routed, shared = given.experts, given.shared
    if not routed.derivative:
        is_quantized = routed.is_quantized or (shared is not None and shared.is_quantized)
        return (
            "scales, or an activation without a derivative"
            if is_quantized
            else "a call through tilework.compat"
        )

    routes_itself = hasattr(given, "logits")
    weights, ids = call.kept[-2:] if routes_itself else (given.weights, given.ids)
    expert_map = getattr(given, "expert_map", None)
    numbers = expert_map if given.expert_mask is None else local_numbers(given.expert_mask)
    local = ids if numbers is None else renumbered(ids, numbers)

    def gradients_of(owner: str, weights: Any, ids: Any, kept: Any, others: set[str]) -> dict[str, Any]:
        wanted = others | {name for name in TRAINED if f"{owner}.{name}" in call.wanted}
        found = expert_gradients(upstream, given.x, getattr(given, owner), weights, ids, kept, wanted)
        return {f"{owner}.{name}" if name in TRAINED else name: each for name, each in found.items()}

    wanted = call.wanted | ({"weights"} if "logits" in call.wanted else set())
    found = gradients_of("experts", weights, local, call.kept[0], wanted)
    if "logits" in wanted:
        found["logits"] = logits_gradient(given, ids, found["weights"])
    if shared is not None:
        ones, everyone = shared.everyones_routes(given.x)
        own = gradients_of("shared", ones, everyone, call.kept[1], wanted & {"x"})
        found |= own | ({"x": found["x"].float() + own["x"]} if "x" in own else {})
    return found


def expert_gradients(
    upstream: torch.Tensor,
    x: torch.Tensor,
    experts: ExpertWeights,
    weights: torch.Tensor,
    ids: torch.Tensor,
    kept: torch.Tensor,
    wanted: Collection[str],
) -> dict[str, torch.Tensor]:
    """The `wanted` gradients among x, weights and TRAINED. `ids` index `experts` directly."""
    tensors = {"x": x, "weights": weights} | experts.trained
    frozen = {name for name in ("gate_up", "down") if getattr(experts, name).weight.is_quantized}
    names = [name for name in tensors if name in wanted and name not in frozen]
    if not names or experts.sizes[0] == 0 or ids.numel() == 0:
        return {name: torch.zeros_like(tensors[name]) for name in names}

    down, shares = experts.down, None
    if down.bias is not None and "weights" in names:
        down = down._replace(bias=down.bias.to(x.dtype))
    if down.lora is not None and down.smooth is not None:
        # Its a takes smoothed activations, and this pass has only the original ones.
        down = down._replace(lora=down.lora._replace(a=down.lora.a * down.smooth.unsqueeze(-2)))
    if any(name.endswith("_bias") for name in names):
        shares = F.pad(weights.to(x.dtype)[..., None], (0, 1), value=1.0).contiguous()
    experts = experts._replace(down=down)
    routes = weights.contiguous(), ids, kept.unflatten(0, ids.shape), shares
    gradients = BACKWARD(upstream.contiguous(), x, experts, *routes, " ".join(names))

    like = tensors | experts.trained
    found = {name: shaped_like(name, like[name], each) for name, each in zip(names, gradients, strict=True)}
    if "down_lora" in found and down.smooth is not None:
        found["down_lora"] = found["down_lora"] * down.smooth.unsqueeze(-2)
    return found
