"""The layer in PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import torch

from tilework.moe.experts import ExpertWeights
from tilework.moe.products import pairing_of
from tilework.ops.gemm.twin import multiply, unpair
from tilework.ops.routing.twin import route_on_cpu
from tilework.ops.sorting.twin import local_numbers, renumbered, sort_on_cpu
from tilework.pointwise import Program

_BATCH_ROWS = 128  # so that intermediates stay in cache, and the allocator reuses their memory
_ROUTING_KEYWORDS = ("score", "renormalize", "bias", "groups", "keep_groups", "scale")
_routed_fields = itemgetter(*ExpertWeights._fields)
_shared_fields = itemgetter(*(f"shared_{name}" for name in ExpertWeights._fields))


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
    routed = ExpertWeights._make(_routed_fields(fields))
    total = _sum_routes(x, routed, weights, ids if numbers is None else renumbered(ids, numbers))

    shared = _shared_fields(fields)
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
    # Decoding is one token at a time. It has nothing to sort, and PyTorch's cost for each call is felt.
    chosen = ids.tolist()[0] if x.shape[0] == 1 else []
    if chosen and min(chosen) >= 0 and max(chosen) < experts.down.shape[0]:
        return weights.float().mm(_run_experts(x.expand(len(chosen), -1), experts, chosen, [1] * len(chosen)))

    routes, counts = sort_on_cpu(ids, len(experts.down))
    total, first = torch.zeros(x.shape, dtype=torch.float32), 0
    for chosen, lengths in _batches(counts.tolist()):
        batch = routes[first : (first := first + sum(lengths))]
        tokens = batch // ids.shape[1]
        outputs = _run_experts(x[tokens], experts, chosen, lengths)
        total.index_add_(0, tokens, outputs.mul_(weights.flatten()[batch, None]))
    return total


def _batches(counts: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The experts that have routes, a few at a time, and how many each has."""
    chosen: list[int] = []
    rows = 0
    for expert, count in enumerate(counts):
        if count:
            chosen.append(expert)
            rows += count
        if rows >= _BATCH_ROWS or (chosen and expert == len(counts) - 1):
            yield chosen, [counts[each] for each in chosen]
            chosen, rows = [], 0


def _run_experts(
    rows: torch.Tensor, experts: ExpertWeights, chosen: list[int], lengths: list[int]
) -> torch.Tensor:
    """Consecutive runs of rows, `lengths` long, each through its chosen expert."""

    def project(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        runs, b = zip(chosen, rows.split_with_sizes(lengths), strict=True), weight.mT
        projected = torch.cat([multiply(run, b[expert]) for expert, run in runs]).float()
        if bias is not None:
            projected += bias[chosen].repeat_interleave(torch.tensor(lengths), 0)
        return projected

    projected = project(rows, experts.gate_up, experts.gate_up_bias)
    parts = unpair(projected, pairing_of(experts.gated, experts.interleaved))
    activations = Program.parse(experts.activation)(*parts).to(rows.dtype)
    return project(activations, experts.down, experts.down_bias)
