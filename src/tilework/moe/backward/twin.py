"""The backward pass in PyTorch, one expert at a time."""

from collections.abc import Sequence

import torch

from tilework.moe.backward.frozen import through_frozen_on_cpu
from tilework.moe.backward.problem import shaped_like
from tilework.moe.weights import ExpertWeights, Projection
from tilework.ops.gemm.twin import multiply
from tilework.ops.sorting.twin import sort_on_cpu
from tilework.pointwise import Program


def backward_on_cpu(
    out: Sequence[torch.Tensor],
    upstream: torch.Tensor,
    x: torch.Tensor,
    experts: ExpertWeights,
    weights: torch.Tensor,
    ids: torch.Tensor,
    kept: torch.Tensor,
    shares: torch.Tensor | None,
    wanted: str,
) -> None:
    like = {"x": x, "weights": weights} | experts.trained
    results = zip(wanted.split(), out, strict=True)
    found = {name: shaped_like(name, like[name], each.zero_()) for name, each in results}
    total = torch.zeros(x.shape if "x" in found else (), dtype=torch.float32)
    activation, derivative = Program.parse(experts.activation), Program.parse(experts.derivative)
    order, counts = sort_on_cpu(ids, experts.sizes[0])
    for expert, routes in enumerate(order.split(counts.tolist())):
        if not len(routes):
            continue
        tokens, share = routes // ids.shape[1], weights.flatten()[routes, None].float()
        parts = kept.flatten(0, 1)[routes].float().tensor_split(2 if experts.gated else 1, 1)
        rows, activations = upstream[tokens], activation(*parts).float()
        _wgrads(found, "down", experts.down, expert, rows, (activations * share).to(x.dtype), share)
        if all(name.startswith("down") for name in found):
            continue
        sums = _dgrad(experts.down, expert, rows)
        if "weights" in found:
            bias = 0 if experts.down.bias is None else rows.float() @ experts.down.bias[expert].float()
            found["weights"].view(-1)[routes] = (activations * sums).sum(1) + bias
        gradients = derivative(*parts, sums * share)
        if experts.gated:
            gradients = torch.stack(gradients, 2 if experts.interleaved else 1).flatten(1)
        projected = gradients.to(x.dtype)
        _wgrads(found, "gate_up", experts.gate_up, expert, projected, x[tokens], 1.0)
        if "x" in found:
            total.index_add_(0, tokens, _dgrad(experts.gate_up, expert, projected))
    if "x" in found:
        found["x"].copy_(total)


def _dgrad(projection: Projection, expert: int, upstream: torch.Tensor) -> torch.Tensor:
    """In float32."""
    if projection.weight.is_quantized:
        sums = through_frozen_on_cpu(upstream, projection, expert)
    else:
        sums = multiply(upstream, projection.weight.codes[expert]).float()
    if lora := projection.lora:
        sums += multiply(_to_rank(upstream, lora.b[expert], lora.scale), lora.a[expert].to(upstream.dtype))
    return sums


def _wgrads(
    found: dict[str, torch.Tensor],
    name: str,
    projection: Projection,
    expert: int,
    upstream: torch.Tensor,
    inputs: torch.Tensor,
    share: torch.Tensor | float,
) -> None:
    lora, factors = projection.lora, {name: (upstream, inputs)}
    if lora and f"{name}_lora" in found:
        factors[f"{name}_lora"] = _to_rank(upstream, lora.b[expert], lora.scale), inputs
    if lora and f"{name}_lora_b" in found:
        factors[f"{name}_lora_b"] = upstream, _to_rank(inputs, lora.a[expert].mT, lora.scale)
    for each, (left, right) in factors.items():
        if each in found:
            found[each][expert] = left.mT.float() @ right.float()
    if f"{name}_bias" in found:
        found[f"{name}_bias"][expert] = (upstream.float() * share).sum(0)


def _to_rank(rows: torch.Tensor, factor: torch.Tensor, scale: float) -> torch.Tensor:
    return (multiply(rows, factor.to(rows.dtype).contiguous()).float() * scale).to(rows.dtype)
