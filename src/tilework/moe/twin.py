"""The layer in PyTorch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilework.formats import Packed
from tilework.moe import one_token
from tilework.moe.weights import ExpertWeights, Projection
from tilework.ops.gemm.twin import multiply_weights, unpair
from tilework.ops.routing.twin import route_on_cpu
from tilework.ops.sorting.twin import local_numbers, renumbered, sort_on_cpu
from tilework.pointwise import Program

_BATCH_ROWS = 128  # so that intermediates stay in cache, and the allocator reuses their memory
_ROUTING_KEYWORDS = ("score", "renormalize", "bias", "groups", "keep_groups", "scale")


def fused_moe_on_cpu(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    experts: ExpertWeights,
    shared: ExpertWeights | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_mask: torch.Tensor | None,
    batch_invariant: bool,
    fast_sums: bool,
    expert_map: torch.Tensor | None = None,
) -> None:
    if batch_invariant:
        # PyTorch orders a matmul's sums by its sizes and its alignment, so each token goes alone, as a copy.
        for token in range(len(x)):
            row, shares, chosen = (each[token].clone()[None] for each in (x, weights, ids))
            own = [each.unflatten(0, (len(x), len(each) // len(x)))[token] for each in out]
            fused_moe_on_cpu(own, row, experts, shared, shares, chosen, expert_mask, False, False, expert_map)
        return
    numbers, kept = expert_map if expert_mask is None else local_numbers(expert_mask), iter(out[1:])
    local = ids if numbers is None else renumbered(ids, numbers)
    total = _sum_routes(x, experts, weights, local, next(kept, None))
    if shared is not None:
        total += _sum_routes(x, shared, *shared.everyones_routes(x), next(kept, None))
    out[0].copy_(total)


def moe_layer_on_cpu(out: Sequence[torch.Tensor], logits: torch.Tensor, k: int, **arguments: Any) -> None:
    weights = logits.new_empty(len(logits), k, dtype=torch.float32)
    ids = logits.new_empty(len(logits), k, dtype=torch.int32)
    if arguments["experts"].derivative:
        *out, weights, ids = out
    rule = {name: arguments.pop(name) for name in _ROUTING_KEYWORDS}
    if arguments["batch_invariant"]:
        for token in range(len(logits)):
            route_on_cpu((weights[token, None], ids[token, None]), logits[token, None].clone(), k, **rule)
    else:
        route_on_cpu((weights, ids), logits, k, **rule)
    fused_moe_on_cpu(out, weights=weights, ids=ids, **arguments)


def _sum_routes(
    x: torch.Tensor,
    experts: ExpertWeights,
    weights: torch.Tensor,
    ids: torch.Tensor,
    kept: torch.Tensor | None,
) -> torch.Tensor:
    """In float32. `kept` takes the activation's arguments, by route."""
    # Decoding is one token at a time. It has nothing to sort, and PyTorch's cost for each call is felt.
    chosen = ids.tolist()[0] if x.shape[0] == 1 else []
    if chosen and min(chosen) >= 0 and max(chosen) < experts.sizes[0]:
        if kept is None and one_token.suits(experts):
            return one_token.sum_routes(x, experts, weights, chosen)
        outputs, parts = _run_experts(x.expand(len(chosen), -1), experts, chosen, [1] * len(chosen))
        if kept is not None:
            kept.copy_(torch.cat(parts, 1))
        return weights.float().mm(outputs)

    if kept is not None:
        kept.zero_()
    routes, counts = sort_on_cpu(ids, experts.sizes[0])
    total, first = torch.zeros(x.shape, dtype=torch.float32), 0
    for chosen, lengths in _batches(counts.tolist()):
        batch = routes[first : (first := first + sum(lengths))]
        tokens = batch // ids.shape[1]
        outputs, parts = _run_experts(x[tokens], experts, chosen, lengths)
        if kept is not None:
            kept[batch] = torch.cat(parts, 1).to(kept.dtype)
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
) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Consecutive runs of rows, `lengths` long, each through its expert; and the activation's arguments."""
    expert_of_row = torch.tensor(chosen)
    if len(chosen) < rows.shape[0]:
        expert_of_row = expert_of_row.repeat_interleave(torch.tensor(lengths))

    def by_row(table: torch.Tensor) -> torch.Tensor:
        return table if table.ndim == 1 else table.index_select(0, expert_of_row)

    def project(inputs: torch.Tensor, projection: Projection, adapted: torch.Tensor) -> torch.Tensor:
        projected = multiply_weights(inputs, projection.weight, chosen, lengths)
        if (lora := projection.lora) is not None:
            a, b = (Packed(each[chosen].to(rows.dtype).contiguous()) for each in (lora.a, lora.b))
            places = list(range(len(chosen)))
            low = multiply_weights(adapted, a, places, lengths).mul_(lora.scale).to(rows.dtype)
            projected += multiply_weights(low, b, places, lengths)
        return projected if projection.bias is None else projected.add_(by_row(projection.bias))

    inputs = rows if experts.gate_up.smooth is None else rows.float() * by_row(experts.gate_up.smooth)
    if experts.gate_up.order is not None:
        inputs = inputs.gather(1, by_row(experts.gate_up.order).long())
    parts = unpair(project(inputs, experts.gate_up, rows), experts.pairing)
    activations = Program.parse(experts.activation)(*parts)
    if experts.down.smooth is not None:
        activations = activations.float() * by_row(experts.down.smooth)
    activations = activations.to(rows.dtype)
    return project(activations, experts.down, activations), parts
