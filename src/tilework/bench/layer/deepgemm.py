"""DeepGEMM's contiguous grouped GEMM in block fp8, between vLLM's routing, permutation and sum."""

import importlib
import importlib.util
from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights
from tilework.bench.layer.vllm import quant_config

_BLOCK = 128
_SUMMED_COLUMNS = 1024  # vLLM's sum takes this many at a time, and has no mask


def import_deepgemm() -> None:
    """Import the copy that vLLM will use. Its own import would hide the reason for a failure."""
    is_installed = importlib.util.find_spec("deep_gemm") is not None
    importlib.import_module("deep_gemm" if is_installed else "vllm.third_party.deep_gemm")


def build_deepgemm(shape: Shape, weights: Weights) -> Layer:
    """Called directly, as vLLM may leave it for Triton: with few tokens, or with narrow experts."""
    if shape.intermediate % _BLOCK or shape.hidden % _BLOCK:
        raise ValueError(f"it takes only sizes that are multiples of {_BLOCK}")
    if shape.hidden % min(shape.hidden, _SUMMED_COLUMNS):
        raise ValueError(f"a hidden size above {_SUMMED_COLUMNS} must be a multiple of that")

    from vllm.model_executor.layers.fused_moe import MoEActivation, fused_topk
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    # By default vLLM rounds scales up to powers of two. Its switch for that would also reach its other layer.
    class PlainScales(DeepGemmExperts):
        def _act_mul_quant(self, input: torch.Tensor, output: torch.Tensor, activation: Any) -> Any:
            return fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(input, output, use_ue8m0=False)

    experts = PlainScales(moe_config=None, quant_config=quant_config(weights))
    common = {
        "activation": MoEActivation.SILU,
        "global_num_experts": shape.experts,
        "expert_tokens_meta": None,
    }

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        shares, ids, _ = fused_topk(x, logits, shape.k, renormalize=True)
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, _BLOCK, use_ue8m0=False)
        sizes = experts.workspace_shapes(
            len(x), 2 * shape.intermediate, shape.hidden, shape.k, local_num_experts=shape.experts, **common
        )
        inputs, products, out = (x.new_empty(size) for size in sizes)
        experts.apply(
            output=out,
            hidden_states=codes,
            w1=weights.gate_up,
            w2=weights.down,
            topk_weights=shares,
            topk_ids=ids,
            expert_map=None,
            a1q_scale=scales,
            a2_scale=None,
            workspace13=inputs,
            workspace2=products,
            apply_router_weight_on_input=False,
            **common,
        )
        return out

    return layer
