"""The layer in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from tilework.moe.products import pairing_of
from tilework.ops.gemm.twin import multiply_groups, unpair
from tilework.ops.routing.twin import route_on_cpu
from tilework.ops.sorting.twin import sort_on_cpu
from tilework.pointwise import Program

_ROUTING_KEYWORDS = ("score", "renormalize", "bias", "groups", "keep_groups", "scale")


def fused_moe_on_cpu(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: str,
    gated: bool,
    interleaved: bool,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> None:
    routes, counts = sort_on_cpu(ids, len(down))
    sizes = counts.tolist()

    def project(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        projected = multiply_groups(rows, weight.mT, sizes).float()
        return projected if bias is None else projected.add_(bias.repeat_interleave(counts, 0))

    tokens = routes // max(ids.shape[1], 1)
    parts = unpair(project(x[tokens], gate_up, gate_up_bias), pairing_of(gated, interleaved))
    activations = Program.parse(activation)(*parts).to(x.dtype).expand(parts[0].shape)
    weighted = project(activations, down, down_bias).mul_(weights.flatten()[routes, None])
    total = torch.zeros(x.shape, dtype=torch.float32)
    out[0].copy_(total.index_add_(0, tokens, weighted))


def moe_layer_on_cpu(out: Sequence[torch.Tensor], logits: torch.Tensor, k: int, **arguments: Any) -> None:
    weights = logits.new_empty(len(logits), k, dtype=torch.float32)
    ids = logits.new_empty(len(logits), k, dtype=torch.int32)
    route_on_cpu((weights, ids), logits, k, **{name: arguments.pop(name) for name in _ROUTING_KEYWORDS})
    fused_moe_on_cpu(out, weights=weights, ids=ids, **arguments)
