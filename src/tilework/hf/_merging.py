"""Merge an adapter into quantised experts, which keep their format."""

import logging
import warnings

import torch

from tilework.formats import Packed, Scheme, four_bits
from tilework.formats.eight_bits import BLOCK, by_row
from tilework.formats.weight import Weight
from tilework.hf._experts import ModelExperts
from tilework.moe.low_rank import Adapter

_log = logging.getLogger("tilework.hf")
# An update that moves more of the codes survives rounding to the nearest, which adds less error.
_MOST_MOVED = 1 / 3


@torch.no_grad()
def merge(experts: ModelExperts, role: str, adapter: Adapter) -> Packed:
    """One expert at a time, to save memory. Returns the weight as it was."""
    projection, adapter = getattr(experts.traced(), role), experts.placed(role, adapter)
    smooth, order, device = projection.smooth, projection.order, projection.weight.codes.device
    old = projection.weight if _has_square_blocks(projection.weight) else by_row(projection.weight)
    if old.is_quantized:
        warnings.warn(
            f"Merging rounds the experts to {old.format} again, so they lose accuracy: the update survives "
            "only on average. To lose nothing, leave the adapter unmerged, or merge it into the float model.",
            stacklevel=1,  # so that it shows once, not for each layer
        )
    parts, sums, random = [], torch.zeros(3, device=device), torch.Generator(device).manual_seed(0)
    for index in range(old.shape[0]):
        with torch.autocast(device.type, enabled=False):
            update = adapter.b[index].float() @ adapter.a[index].float() * adapter.scale
        if smooth is not None:
            update /= smooth[index] if projection.smooths_by_expert else smooth
        if order is not None:
            update = update[:, order[index]]
        if not update.isfinite().all():
            raise ValueError("The adapter holds NaN or infinity, so it cannot be merged.")
        before = _decoded(matrix := old.select(index))
        parts.append(_nudged(matrix, before, update, random) or _rounded_like(matrix, before + update))
        change = _decoded(parts[-1]) - before
        sums += torch.stack(
            [update.square().sum(), (change * update).sum(), (change - update).square().sum()]
        )
    columns = zip(*(each.tensors for each in parts), strict=True)
    stacks = [None if each[0] is None else torch.stack(each) for each in columns]
    put(experts, role, Packed._make([*stacks, *old.settings]))
    size, kept, error = sums.tolist()
    if size:
        message = "Merging into %s kept %.0f%% of the update, with an error of %.2f times its size."
        _log.info(message, role, 100 * kept / size, (error / size) ** 0.5)
    return projection.weight


def put(experts: ModelExperts, role: str, weight: Packed) -> None:
    """In the form that the experts hold it in now."""
    held = getattr(experts, role)
    weight = weight.map(lambda each: each.to(held.device))
    if isinstance(held, Weight):
        setattr(experts, role, Weight.of(weight))
    else:
        setattr(experts, role, weight.codes.to(held.dtype))
        setattr(experts, f"{role}_scale", weight.scale)


def _decoded(matrix: Packed) -> torch.Tensor:
    if not matrix.is_quantized:
        return matrix.codes.float()
    return matrix.kind.decode(matrix, torch.float32, slice(None))


def _rounded_like(old: Packed, matrix: torch.Tensor) -> Packed:
    """To the nearest codes, under new scales."""
    if not old.is_quantized:
        return Packed(matrix.to(old.codes.dtype))
    block = BLOCK if _has_square_blocks(old) else None
    group_size = None if block or old.format == "bf12" else old.group_size or old.inputs_in_group
    scheme = Scheme(old.format, old.inputs, block)
    new = old.kind.round(matrix, scheme, group_size, old.zero is not None, None)
    assert new.scale is not None and old.scale is not None
    return new._replace(scale=new.scale.reshape(old.scale.shape))


def _has_square_blocks(weight: Packed) -> bool:
    return weight.scaling is not None and weight.scaling.outputs == weight.scaling.group_size == BLOCK


def _nudged(
    old: Packed, before: torch.Tensor, update: torch.Tensor, random: torch.Generator
) -> Packed | None:
    """Each code moves to a neighbour with the chance that is right on average. None if too many would.

    Rounding to the nearest would put every weight back: in int4, it kept 1% of an update to Granite.
    """
    if old.codes.itemsize > 1:
        return None
    codes, count = old.codes.view(torch.uint8), 256
    if codes.shape != before.shape:
        codes, count = torch.stack([codes & 15, codes >> 4], -1).flatten(1), 16

    def holding(new: torch.Tensor) -> Packed:
        new = four_bits.pack(new, new.shape[1]) if count == 16 else new
        return old._replace(codes=new.view(old.codes.dtype))

    chances, neighbours = torch.zeros_like(update), codes
    for step in (1, count - 1, count // 2 + 1):  # the last takes a float's zero to the other sign
        others = (codes + step) & (count - 1)
        shares = (update / (_decoded(holding(others)) - before)).nan_to_num_(0, 0, 0)
        neighbours, chances = torch.where(shares > chances, others, neighbours), chances.maximum(shares)
    if chances.clamp_(max=1).mean() > _MOST_MOVED:
        return None
    draws = torch.rand(update.shape, generator=random, device=update.device)
    return holding(torch.where(draws < chances, neighbours, codes))
