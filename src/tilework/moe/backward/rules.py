"""The layer's gradients, composed from the sort, the GEMM and one elementwise kernel."""

from collections.abc import Collection
from typing import Any

import torch

from tilework.moe.backward.frozen import through_frozen
from tilework.moe.backward.operators import activation_gradients, sum_routes
from tilework.moe.weights import TRAINED, ExpertWeights, Projection
from tilework.ops.gemm.api import gemm, grouped_gemm
from tilework.ops.gemm.outer import STEP, grouped_outer, take_rows
from tilework.ops.routing.gradients import logits_gradient
from tilework.ops.sorting.api import sort_flat
from tilework.ops.sorting.twin import local_numbers, renumbered
from tilework.runtime.gradients import Backward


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
    wanted = {name for name in tensors if name in wanted and name not in frozen}
    count, k = experts.sizes[0], ids.shape[1]
    if not wanted or count == 0 or ids.numel() == 0:
        return {name: torch.zeros_like(tensors[name]) for name in wanted}

    # Sorted again, now with each expert's rows padded to whole K steps of wgrad.
    entries, labels, _ = sort_flat(ids, STEP, count, None, True, False)
    experts_in_order = torch.arange(count, dtype=torch.int32, device=x.device)
    ascending = labels.where(labels >= 0, count)  # unused steps, labelled -1, come last
    ends = STEP * torch.searchsorted(ascending, experts_in_order, right=True, out_int32=True)
    tokens = (entries // k)[:, None]  # `sum_routes` with k = 1 is a gather that gives zeros for padding

    found: dict[str, torch.Tensor] = {}
    gate_up, down = (
        _Stage("gate_up", experts.gate_up, ends, wanted),
        _Stage("down", experts.down, ends, wanted),
    )
    by_row = sum_routes(upstream, tokens)[0]
    past_down = any(not name.startswith("down") for name in wanted)
    if past_down or down.wants_inputs:
        low = down.through_b(by_row)
        # Not yet scaled by the routing weight, this could overflow float16 where the gradient does not.
        wide = torch.float32 if x.dtype == torch.float16 else x.dtype
        through_down = down.dgrad(by_row, low, wide) if past_down else None
        programs = (experts.activation, experts.derivative, experts.pairing)
        projected, of_weights, activations = activation_gradients(
            entries, weights.contiguous(), kept, through_down, *programs, down.wants_inputs
        )
        del through_down
        found |= down.wgrads(by_row, low, activations)
        del activations
    if "down_bias" in wanted:
        shares = take_rows(weights.reshape(-1, 1), entries).to(x.dtype)
        found["down_bias"] = grouped_outer(shares, by_row, ends, tensors["down_bias"])[:, 0]
    del by_row

    if gate_up.wants_inputs or "x" in wanted:
        low = gate_up.through_b(projected)
    if gate_up.wants_inputs:
        found |= gate_up.wgrads(projected, low, sum_routes(x, tokens)[0])
    if "gate_up_bias" in wanted:
        ones = x.new_ones(entries.shape[0], 1)
        found["gate_up_bias"] = grouped_outer(ones, projected, ends, tensors["gate_up_bias"])[:, 0]
    if wanted & {"x", "weights"}:
        places = _places(entries, ids)
    if "x" in wanted:
        found["x"] = sum_routes(gate_up.dgrad(projected, low, x.dtype), places)[0]
    if "weights" in wanted:
        found["weights"] = take_rows(of_weights[:, None], places.flatten()).view(ids.shape)
        if experts.down.bias is not None:
            found["weights"] = found["weights"] + _through_bias(upstream, experts.down.bias, ids)
    return found


class _Stage:
    """One projection's share of the backward pass. `upstream` and `inputs` are sorted and padded rows."""

    def __init__(
        self, name: str, projection: Projection, ends: torch.Tensor, wanted: Collection[str]
    ) -> None:
        self.name, self.projection, self.ends, self.wanted = name, projection, ends, wanted
        self.wants_inputs = any(name + part in wanted for part in ("", "_lora", "_lora_b"))
        self.lora = projection.lora
        # Down's a takes smoothed activations, and this pass has only the original ones.
        self.smooth = projection.smooth if name == "down" else None
        if self.lora is not None and self.smooth is not None:
            self.lora = self.lora._replace(a=(self.lora.a * self.smooth.unsqueeze(-2)).to(self.lora.a.dtype))

    def through_b(self, upstream: torch.Tensor) -> Any:
        """The gradient of `inputs @ a.T`, or None without an adapter."""
        return self.lora and self._scaled(upstream, self.lora.b, self.lora.scale)

    def dgrad(self, upstream: torch.Tensor, low: Any, dtype: torch.dtype) -> torch.Tensor:
        if self.projection.weight.is_quantized:
            (out,) = through_frozen(
                upstream, self.projection._replace(bias=None, lora=None), self.ends, dtype
            )
        else:
            out = grouped_gemm(upstream, self.projection.weight.codes, self.ends, out_dtype=dtype)
        return grouped_gemm(low, self.lora.a, self.ends, out=out, accumulate=True) if self.lora else out

    def wgrads(self, upstream: torch.Tensor, low: Any, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        found, name, lora = {}, self.name, self.lora
        if name in self.wanted:
            found[name] = grouped_outer(upstream, inputs, self.ends, self.projection.weight.codes)
        if lora and f"{name}_lora" in self.wanted:
            of_a = grouped_outer(low, inputs, self.ends, lora.a)
            found[f"{name}_lora"] = of_a if self.smooth is None else of_a * self.smooth.unsqueeze(-2)
        if lora and f"{name}_lora_b" in self.wanted:
            through_a = self._scaled(inputs, lora.a.mT, lora.scale)
            found[f"{name}_lora_b"] = grouped_outer(upstream, through_a, self.ends, lora.b)
        return found

    def _scaled(self, rows: torch.Tensor, factor: torch.Tensor, scale: float) -> torch.Tensor:
        return grouped_gemm(rows, factor, self.ends, b_scale=scale)


def _places(entries: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Each route's sorted row, or the number of rows for one that was skipped."""
    rows = torch.arange(entries.shape[0], dtype=torch.int32, device=ids.device)
    places = rows.new_full((ids.numel() + 1,), entries.shape[0]).scatter(0, entries.long(), rows)
    return places[:-1].view(ids.shape)  # padding rows were scattered to the extra last element


def _through_bias(upstream: torch.Tensor, bias: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    by_expert = gemm(upstream, bias.to(upstream.dtype).mT, out_dtype=torch.float32)
    exists = (ids >= 0) & (ids < bias.shape[0])
    return by_expert.gather(1, ids.where(exists, 0).long()).where(exists, 0)
