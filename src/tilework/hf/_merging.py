"""Merge an adapter into quantised experts, which keep their format."""

import logging
import warnings

import torch

from tilework.formats import Packed, Scheme
from tilework.formats.eight_bits import BLOCK
from tilework.formats.weight import Weight
from tilework.hf._experts import ModelExperts
from tilework.moe.low_rank import Adapter

_log = logging.getLogger("tilework.hf")


@torch.no_grad()
def merge(experts: ModelExperts, role: str, adapter: Adapter) -> Packed:
    """One expert at a time, to save memory. Returns the weight as it was."""
    projection, adapter = getattr(experts.traced(), role), experts.placed(role, adapter)
    old, smooth, order = projection.weight, projection.smooth, projection.order
    if old.is_quantized:
        warnings.warn(
            f"Merging rounds the experts to {old.format} again, which loses most of an update smaller "
            "than a quantisation step, and adds rounding error. To keep it all, leave the adapter unmerged, "
            "or merge it into the model in floats.",
            stacklevel=1,  # so that it shows once, not for each layer
        )
    parts, sums = [], torch.zeros(3, device=old.codes.device)
    for index in range(old.shape[0]):
        with torch.autocast(old.codes.device.type, enabled=False):
            update = adapter.b[index].float() @ adapter.a[index].float() * adapter.scale
        if smooth is not None:
            update /= smooth[index] if projection.smooths_by_expert else smooth
        if order is not None:
            update = update[:, order[index]]
        if not update.isfinite().all():
            raise ValueError("The adapter holds NaN or infinity, so it cannot be merged.")
        before = _decoded(old.select(index))
        parts.append(_rounded_like(old, before + update))
        change = _decoded(parts[-1]) - before
        sums += torch.stack(
            [update.square().sum(), (change * update).sum(), (change - update).square().sum()]
        )
    size, kept, error = sums.tolist()
    if size:  # rounding again could change even weights that have no update
        columns = zip(*(each.tensors for each in parts), strict=True)
        codes, scale, zero, overall = (None if each[0] is None else torch.stack(each) for each in columns)
        if scale is not None and scale.numel() == old.scale.numel():
            scale = scale.view(old.scale.shape)
        put(experts, role, old._replace(codes=codes, scale=scale, zero=zero, global_scale=overall))
        message = "Merging into %s kept %.0f%% of the update, with an error of %.2f times its size."
        _log.info(message, role, 100 * kept / size, (error / size) ** 0.5)
    return old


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
    if not old.is_quantized:
        return Packed(matrix.to(old.codes.dtype))
    scaling = old.scaling
    block = BLOCK if scaling and scaling.outputs == scaling.group_size == BLOCK else None
    group_size = None if block or old.format == "bf12" else old.group_size or old.inputs_in_group
    return old.kind.round(
        matrix, Scheme(old.format, old.inputs, block), group_size, old.zero is not None, None
    )
