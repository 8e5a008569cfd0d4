"""One rank's share of a layer's experts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilework.formats import Packed
from tilework.formats.eight_bits import by_row
from tilework.moe.weights import ExpertWeights, Projection

_ALIGNED = 16  # inputs, so that rows of 8-bit codes stay on TMA's 16-byte boundaries
_INT4_MIDDLE = 8


def mapped(experts: ExpertWeights, function: Callable[[torch.Tensor], torch.Tensor]) -> ExpertWeights:
    def one(projection: Projection) -> Projection:
        bias, smooth, order = (None if each is None else function(each) for each in projection[1:4])
        return Projection(projection.weight.map(function), bias, smooth, order)

    return experts._replace(gate_up=one(experts.gate_up), down=one(experts.down))


def some_experts(experts: ExpertWeights, chosen: Sequence[int]) -> ExpertWeights:
    """Only a smoothing that all experts share has one dimension."""
    return mapped(experts, lambda each: each if each.ndim == 1 else each[list(chosen)])


def tensor_shard(experts: ExpertWeights, rank: int, ranks: int) -> ExpertWeights | None:
    """Its intermediate channels, or None if it has none.

    Any division gives the same sum, so it falls between down's groups, evenly or not, and none straddles it.
    """
    if ranks == 1:
        return experts
    gate_up, down, channels = experts.gate_up, experts.down, experts.sizes[2]
    group = down.weight.inputs_in_group
    unit = math.lcm(group, 2) if group else _ALIGNED
    # Rounding up gives rank 0, which adds down's bias, a share whenever any rank has one.
    start, stop = (
        min(-(-math.ceil(channels / unit) * each // ranks) * unit, channels) for each in (rank, rank + 1)
    )
    if start == stop:
        return None
    rows = experts.rows_of(torch.arange(start, stop, device=gate_up.weight.codes.device))
    first = gate_up._replace(weight=_some_outputs(gate_up.weight, rows))
    first = first if first.bias is None else first._replace(bias=first.bias[:, rows])
    smooth = None if down.smooth is None else down.smooth[..., start:stop]
    second = Projection(
        down.weight.kind.some_inputs(down.weight, start, stop), None if rank else down.bias, smooth
    )
    return experts._replace(gate_up=first, down=second)


def _some_outputs(weight: Packed, rows: torch.Tensor) -> Packed:
    block = weight.scaling.outputs if weight.scaling else 1
    blocks = rows[::block] // block
    if block > 1 and (rows // block == blocks.repeat_interleave(block)[: len(rows)]).all():
        scale: Any = weight.scale
        return weight._replace(codes=weight.codes[:, rows], scale=scale[:, blocks])
    return by_row(weight).map(lambda each: each[:, rows])


def concatenated(parts: Sequence[ExpertWeights]) -> ExpertWeights:
    """In memory of its own. Some may have zero points or an order where others need none."""

    def joined(tensors: Sequence[Any], usual: Callable[[torch.Tensor], Any] | None = None) -> Any:
        if (given := next((each for each in tensors if each is not None), None)) is None:
            return None
        if given.ndim == 1:
            return given.clone()
        counts = [part.sizes[0] for part in parts]
        filled = [
            usual(given[0]).expand(count, *given.shape[1:]) if usual and each is None else each
            for each, count in zip(tensors, counts, strict=True)
        ]
        return torch.cat(filled).contiguous()

    def one(projections: Sequence[Projection]) -> Projection:
        weights, biases, smooths, orders, _ = zip(*projections, strict=True)
        codes, scales, zeros, overall = zip(*(each.tensors for each in weights), strict=True)
        zero = joined(zeros, lambda like: torch.full_like(like, _INT4_MIDDLE))
        weight = Packed(joined(codes), joined(scales), zero, joined(overall), *weights[0].settings)
        return Projection(
            weight, joined(biases), joined(smooths), joined(orders, lambda like: like.sort().values)
        )

    return parts[0]._replace(
        gate_up=one([each.gate_up for each in parts]), down=one([each.down for each in parts])
    )
