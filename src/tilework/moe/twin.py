"""The layer in PyTorch."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from tilework.moe.experts import ExpertWeights
from tilework.moe.products import pairing_of
from tilework.ops.gemm.twin import multiply_groups, unpair
from tilework.ops.routing.twin import route_on_cpu
from tilework.ops.sorting.twin import local_numbers, renumbered, sort_on_cpu
from tilework.pointwise import Program

_ROUTING_KEYWORDS = ("score", "renormalize", "bias", "groups", "keep_groups", "scale")


def fused_moe_on_cpu(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_mask: torch.Tensor | None,
    expert_map: torch.Tensor | None = None,
    **fields: Any,
) -> None:
    numbers = expert_map if expert_mask is None else local_numbers(expert_mask)
    routed = ExpertWeights(*(fields[name] for name in ExpertWeights._fields))
    total = _sum_routes(x, routed, weights, ids if numbers is None else renumbered(ids, numbers))

    shared = [fields[f"shared_{name}"] for name in ExpertWeights._fields]
    for tensors in zip_longest(*shared[:4]):
        always = x.new_ones(len(x), 1), ids.new_zeros(len(x), 1)
        total += _sum_routes(x, ExpertWeights._make([*tensors, *shared[4:]]), *always)
    out[0].copy_(total)


def moe_layer_on_cpu(out: Sequence[torch.Tensor], logits: torch.Tensor, k: int, **arguments: Any) -> None:
    weights = logits.new_empty(len(logits), k, dtype=torch.float32)
    ids = logits.new_empty(len(logits), k, dtype=torch.int32)
    route_on_cpu((weights, ids), logits, k, **{name: arguments.pop(name) for name in _ROUTING_KEYWORDS})
    fused_moe_on_cpu(out, weights=weights, ids=ids, **arguments)


def _sum_routes(
    x: torch.Tensor, experts: ExpertWeights, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """In float32."""
    gate_up, down, gate_up_bias, down_bias, activation, gated, interleaved = experts

    def activate(projected: torch.Tensor) -> torch.Tensor:
        parts = unpair(projected, pairing_of(gated, interleaved))
        return Program.parse(activation)(*parts).to(x.dtype).expand_as(parts[0])

    # Decoding is one token at a time. It has nothing to sort, and PyTorch's cost for each call is felt.
    chosen = ids.tolist()[0] if x.shape[0] == 1 and x.dtype != torch.float16 else []
    if chosen and min(chosen) >= 0 and max(chosen) < down.shape[0]:
        activations = activate(_project_each([x[0]] * len(chosen), chosen, gate_up, gate_up_bias))
        return weights.float() @ _project_each(activations.unbind(), chosen, down, down_bias)

    routes, counts = sort_on_cpu(ids, len(down))
    tokens = routes // max(ids.shape[1], 1)
    activations = activate(_project_runs(x[tokens], counts, gate_up, gate_up_bias))
    weighted = _project_runs(activations, counts, down, down_bias).mul_(weights.flatten()[routes, None])
    return torch.zeros(x.shape, dtype=torch.float32).index_add_(0, tokens, weighted)


def _project_each(
    rows: Sequence[torch.Tensor], experts: list[int], weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    products = [torch.mv(weight[expert], row) for expert, row in zip(experts, rows, strict=True)]
    projected = torch.stack(products).float()
    return projected if bias is None else projected.add_(bias[experts])


def _project_runs(
    rows: torch.Tensor, counts: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    projected = multiply_groups(rows, weight.mT, counts.tolist()).float()
    return projected if bias is None else projected.add_(bias.repeat_interleave(counts, 0))
