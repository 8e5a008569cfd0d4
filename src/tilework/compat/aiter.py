"""Stand-ins for `aiter.fused_moe.moe_sorting` and `aiter.topk_softmax`."""

import torch

from tilework.compat._options import require
from tilework.ops.routing.api import route_and_number, routing_arguments
from tilework.ops.sorting import api as sorting
from tilework.ops.sorting.policy import SortingPolicy
from tilework.runtime.checks import check_choice, check_range, check_shape, check_type

_DISPATCH = {0: None, 1: SortingPolicy("recount", 128, 4), 2: SortingPolicy("read_scan", 128, 4)}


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
    check_type("model_dim", model_dim, int)
    check_range("model_dim", model_dim, 0, 2**31 - 1)
    moe_buf = torch.empty((topk_ids.shape[0], model_dim), dtype=moebuf_dtype, device=topk_ids.device)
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
    out = {
        "topk_weights": topk_weights,
        "topk_indices": topk_indices,
        "token_expert_indices": token_expert_indices,
    }
    for name, tensor in out.items():
        check_type(name, tensor, torch.Tensor)
        check_shape(name, tensor, ("tokens", "k"))
    arguments = routing_arguments(gating_output, topk_indices.shape[1], "softmax", need_renorm)
    route_and_number(*arguments, topk_indices.dtype, out=list(out.values()))
