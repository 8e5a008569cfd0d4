"""Stand-ins for AITER's sorting, top-k and quantisation. As there, int8 codes are truncated."""

from collections.abc import Sequence
from typing import Any

import torch

from tilework.compat._options import require
from tilework.ops.quant.api import moe_smoothquant, smoothquant
from tilework.ops.quant.problem import LARGEST_CODES
from tilework.ops.routing.api import route_and_number, routing_fields
from tilework.ops.sorting import api as sorting
from tilework.ops.sorting.policy import SortingPolicy
from tilework.runtime.checks import (
    check_choice,
    check_dtype,
    check_integer,
    check_shape,
    check_type,
)
from tilework.runtime.errors import KnownAs

_DISPATCH = {0: None, 1: SortingPolicy("recount", 128, 4), 2: SortingPolicy("read_scan", 128, 4)}
_SORTING_NAMES = {
    "ids": "topk_ids",
    "weights": "topk_weights",
    "num_tokens": "num_local_tokens",
    "zero": "moe_buf",
}
_TOPK_OUTPUTS = ("topk_weights", "topk_indices", "token_expert_indices")
_TOPK_NAMES = {"logits": "gating_output", "renormalize": "need_renorm"} | {
    f"out[{place}]": name for place, name in enumerate(_TOPK_OUTPUTS)
}
_QUANT_NAMES = {"x": "input", "smooth": "x_scale", "ids": "topk_ids", "out[0]": "out", "out[1]": "y_scale"}
_PER_TOKEN_NAMES = {"smooth": "x_scale"}


def moe_sorting(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: torch.Tensor | None = None,
    num_local_tokens: torch.Tensor | None = None,
    dispatch_policy: int = 0,
    return_local_topk_ids: bool = False,
    accumulate: bool = True,
    flat: bool = False,
    output_aux: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Return `sorted_ids, sorted_weights, sorted_expert_ids, num_valid_ids` and a cleared `moe_buf`.

    `dispatch_policy` 1 sorts in one launch, 2 in several, and 0 chooses.
    """
    require("return_local_topk_ids", return_local_topk_ids, False)
    require("accumulate", accumulate, True)
    require("flat", flat, False)
    require("output_aux", output_aux, False)
    check_choice("dispatch_policy", dispatch_policy, tuple(_DISPATCH))
    check_type("topk_ids", topk_ids, torch.Tensor)
    check_shape("topk_ids", topk_ids, ("tokens", "k"))
    check_integer("model_dim", model_dim, 0, 2**31 - 1)
    moe_buf = torch.empty((topk_ids.shape[0], model_dim), dtype=moebuf_dtype, device=topk_ids.device)
    with KnownAs(_SORTING_NAMES):
        routes = sorting.moe_sorting(
            topk_ids,
            topk_weights,
            num_experts,
            block_size,
            expert_mask=expert_mask,
            num_tokens=num_local_tokens,
            zero=moe_buf,
            policy=_DISPATCH[dispatch_policy],
        )
    return *routes, moe_buf


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """Fill the first three arguments, which are [tokens, k]."""
    require("num_shared_experts", num_shared_experts, 0)
    require("shared_expert_scoring_func", shared_expert_scoring_func, "")
    out = [topk_weights, topk_indices, token_expert_indices]
    for name, tensor in zip(_TOPK_OUTPUTS, out, strict=True):
        check_type(name, tensor, torch.Tensor)
        check_shape(name, tensor, ("tokens", "k"))
    with KnownAs(_TOPK_NAMES):
        arguments = routing_fields(gating_output, topk_indices.shape[1], "softmax", need_renorm)
        route_and_number(*arguments, topk_indices.dtype, out=out)


def smoothquant_fwd(
    out: torch.Tensor, input: torch.Tensor, x_scale: torch.Tensor, y_scale: torch.Tensor
) -> None:
    """Fill `out` with the codes of `input * x_scale`, and `y_scale` with a scale for each row."""
    _check_tensors(out=out, input=input, x_scale=x_scale, y_scale=y_scale)
    outputs = out, _viewed("y_scale", y_scale, input.shape[:-1])
    smooth = _viewed("x_scale", x_scale, input.shape[-1:])
    with KnownAs(_QUANT_NAMES):
        smoothquant(input, smooth, **_rule("out", out.dtype), out=outputs)


def moe_smoothquant_fwd(
    out: torch.Tensor,
    input: torch.Tensor,
    x_scale: torch.Tensor,
    topk_ids: torch.Tensor,
    y_scale: torch.Tensor,
) -> None:
    """Fill row `slot * tokens + token` of `out` and of `y_scale`. `x_scale` has a row for each expert."""
    _check_tensors(out=out, input=input, x_scale=x_scale, topk_ids=topk_ids, y_scale=y_scale)
    check_shape("input", input, ("tokens", "columns"))
    check_shape("topk_ids", topk_ids, (input.shape[0], "k"))
    shape = (topk_ids.shape[1], *input.shape)
    outputs = _viewed("out", out, shape), _viewed("y_scale", y_scale, shape[:2])
    smooth = x_scale.squeeze(1) if x_scale.ndim == 3 else x_scale
    with KnownAs(_QUANT_NAMES):
        moe_smoothquant(input, smooth, topk_ids, **_rule("out", out.dtype), out=outputs)


def pertoken_quant(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the codes of `x * x_scale`, and their scales as [..., 1]."""
    _check_tensors(x=x)
    check_type("x_scale", x_scale, torch.Tensor, optional=True)
    require("scale", scale, None)
    rule = _rule("quant_dtype", quant_dtype)
    if dtypeMax is not None:
        require("dtypeMax", dtypeMax, LARGEST_CODES[quant_dtype])
    smooth = None if x_scale is None else _viewed("x_scale", x_scale, x.shape[-1:])
    with KnownAs(_PER_TOKEN_NAMES):
        codes, scales = smoothquant(x, smooth, **rule)
    return codes, scales.unsqueeze(-1).to(scale_dtype)


def _rule(name: str, dtype: torch.dtype) -> dict[str, Any]:
    check_dtype(name, dtype, LARGEST_CODES)
    return {"dtype": dtype, "rounding": "zero" if dtype == torch.int8 else "nearest"}


def _check_tensors(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        check_type(name, tensor, torch.Tensor)


def _viewed(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """AITER reads these as flat memory, so callers shape them as they like."""
    try:
        return tensor.view(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must be viewable as {list(shape)}."
        ) from None
