"""The layer in PyTorch."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch

from tilework.moe import one_token
from tilework.moe.problem import SHARED_FIELDS
from tilework.moe.weights import ExpertWeights, Projection, each_expert
from tilework.ops.gemm.twin import multiply, multiply_scaled, unpair
from tilework.ops.quant.twin import quantize
from tilework.ops.routing.twin import route_on_cpu
from tilework.ops.sorting.twin import local_numbers, renumbered, sort_on_cpu
from tilework.pointwise import Program

_BATCH_ROWS = 128  # so that intermediates stay in cache, and the allocator reuses their memory
_ROUTING_KEYWORDS = ("score", "renormalize", "bias", "groups", "keep_groups", "scale")
_routed_fields = itemgetter(*ExpertWeights._fields)
_shared_fields = itemgetter(*SHARED_FIELDS)


def fused_moe_on_cpu(
    out: Sequence[torch.Tensor],
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    expert_mask: torch.Tensor | None,
    batch_invariant: bool,
    expert_map: torch.Tensor | None = None,
    **fields: Any,
) -> None:
    if batch_invariant:
        # PyTorch orders a matmul's sums by its sizes and its alignment, so each token goes alone, as a copy.
        for token in range(len(x)):
            row, shares, chosen = (each[token].clone()[None] for each in (x, weights, ids))
            own = [each.unflatten(0, (len(x), len(each) // len(x)))[token] for each in out]
            fused_moe_on_cpu(own, row, shares, chosen, expert_mask, False, expert_map, **fields)
        return
    numbers = expert_map if expert_mask is None else local_numbers(expert_mask)
    routed = ExpertWeights._make(_routed_fields(fields))
    kept = iter(out[1:])
    total = _sum_routes(
        x, routed, weights, ids if numbers is None else renumbered(ids, numbers), next(kept, None)
    )

    for shared in each_expert(_shared_fields(fields)):
        total += _sum_routes(x, shared, x.new_ones(len(x), 1), ids.new_zeros(len(x), 1), next(kept, None))
    out[0].copy_(total)


def moe_layer_on_cpu(out: Sequence[torch.Tensor], logits: torch.Tensor, k: int, **arguments: Any) -> None:
    weights = logits.new_empty(len(logits), k, dtype=torch.float32)
    ids = logits.new_empty(len(logits), k, dtype=torch.int32)
    if arguments["derivative"]:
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
    if chosen and min(chosen) >= 0 and max(chosen) < experts.down.shape[0]:
        if kept is None and one_token.suits(experts):
            return one_token.sum_routes(x, experts, weights, chosen)
        outputs, parts = _run_experts(x.expand(len(chosen), -1), experts, chosen, [1] * len(chosen))
        if kept is not None:
            kept.copy_(torch.cat(parts, 1))
        return weights.float().mm(outputs)

    if kept is not None:
        kept.zero_()
    routes, counts = sort_on_cpu(ids, len(experts.down))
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

    def multiply_runs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        runs, columns = zip(chosen, a.split_with_sizes(lengths), strict=True), b.mT
        return torch.cat([multiply(run, columns[expert]) for expert, run in runs])

    def project(inputs: torch.Tensor, projection: Projection) -> torch.Tensor:
        weight, bias, scale, _ = projection
        if scale is None:
            projected = multiply_runs(inputs, weight).float()
        else:
            codes, scales = quantize(inputs.float(), weight.dtype, projection.group_size)
            if projection.scales_by_output:
                projected = (multiply_runs(codes, weight) * scales).mul_(by_row(scale.flatten(1)))
            else:
                runs = zip(chosen, codes.split(lengths), scales.split(lengths), strict=True)
                projected = torch.cat(
                    [multiply_scaled(a, weight[e].mT, own, scale[e].mT.float()) for e, a, own in runs]
                )
        return projected if bias is None else projected.add_(by_row(bias))

    inputs = rows if experts.gate_up_smooth is None else rows.float() * by_row(experts.gate_up_smooth)
    parts = unpair(project(inputs, experts.first), experts.pairing)
    activations = Program.parse(experts.activation)(*parts)
    if experts.down_smooth is not None:
        activations = activations.float() * by_row(experts.down_smooth)
    return project(activations.to(rows.dtype), experts.second), parts
