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
    def activate(projected: torch.Tensor) -> torch.Tensor:
        parts = unpair(projected, pairing_of(gated, interleaved))
        return Program.parse(activation)(*parts).to(x.dtype).expand_as(parts[0])

    # Decoding is one token at a time. It has nothing to sort, and PyTorch's cost for each call is felt.
    chosen = ids.tolist()[0] if x.shape[0] == 1 and x.dtype != torch.float16 else []
    if chosen and min(chosen) >= 0 and max(chosen) < down.shape[0]:
        activations = activate(_project_each([x[0]] * len(chosen), chosen, gate_up, gate_up_bias))
        out[0].copy_(weights.float() @ _project_each(activations.unbind(), chosen, down, down_bias))
        return

    routes, counts = sort_on_cpu(ids, len(down))
    tokens = routes // max(ids.shape[1], 1)
    activations = activate(_project_runs(x[tokens], counts, gate_up, gate_up_bias))
    weighted = _project_runs(activations, counts, down, down_bias).mul_(weights.flatten()[routes, None])
    out[0].copy_(torch.zeros(x.shape, dtype=torch.float32).index_add_(0, tokens, weighted))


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


def moe_layer_on_cpu(out: Sequence[torch.Tensor], logits: torch.Tensor, k: int, **arguments: Any) -> None:
    weights = logits.new_empty(len(logits), k, dtype=torch.float32)
    ids = logits.new_empty(len(logits), k, dtype=torch.int32)
    route_on_cpu((weights, ids), logits, k, **{name: arguments.pop(name) for name in _ROUTING_KEYWORDS})
    fused_moe_on_cpu(out, weights=weights, ids=ids, **arguments)
