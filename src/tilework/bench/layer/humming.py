"""Humming 0.1.21's GEMMs on its own default tiles, with vLLM's routing, sort and sum."""

import functools
import json
from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights

_FORMATS: dict[str, dict[str, str]] = {
    "int4": {"b_dtype": "uint4"},
    "mxfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"},
    "nvfp4": {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_2_type": "channel"},
}
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b"}


def build_humming(shape: Shape, weights: Weights) -> Layer:
    """Its indexed GEMM gathers rows itself, and is vLLM's default."""
    from vllm.model_executor.layers.fused_moe import fused_topk
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    gate_up, down = (_Gemm(weight, "indexed") for weight in weights[:2])

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        shares, ids, _ = fused_topk(x, logits, shape.k, renormalize=True)
        routes, sorts = ids.numel(), {}
        for height in {gemm.tiles(routes)["block_shape"][0] for gemm in (gate_up, down)}:
            sort = moe_align_block_size(ids, height, shape.experts, ignore_invalid_experts=True)
            sorts[height] = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), sort, strict=True))
        for gemm, activation, k in ((gate_up, {}, shape.k), (down, _SWIGLU, 1)):
            sorted_routes = sorts[gemm.tiles(routes)["block_shape"][0]]
            x = gemm(*gemm.prepared(x, **activation), routes, top_k=k, **sorted_routes)
        return moe_fused_mul_sum(x.view(-1, shape.k, shape.hidden), shares)

    return layer


def build_humming_grouped(shape: Shape, weights: Weights) -> Layer:
    """Its grouped GEMM takes a sorted copy of the rows, which can pay in a large batch."""
    from vllm.model_executor.layers.fused_moe import fused_topk
    from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as copies

    gate_up, down = (_Gemm(weight, "grouped_contiguous") for weight in weights[:2])
    experts, device = shape.experts, weights.down.device
    scratch = functools.cache(
        lambda tokens: copies.MoEPermuteScratch(tokens, shape.k, experts, experts, device)
    )

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        shares, ids, _ = fused_topk(x, logits, shape.k, renormalize=True)
        routes, out, (rows, scales) = ids.numel(), torch.empty_like(x), gate_up.prepared(x)
        memory = {"permuted_hidden_states": rows.new_empty(routes, shape.hidden), "scratch": scratch(len(x))}
        rows, scales, offsets, places, _ = copies.moe_permute(rows, scales, ids, experts, experts, **memory)
        rows = gate_up(rows, scales, routes, expert_layout=offsets)
        rows = down(*down.prepared(rows, **_SWIGLU), routes, expert_layout=offsets)
        copies.moe_unpermute(out, rows, shares, places, offsets)
        return out

    return layer


class _Gemm:
    def __init__(self, weight: Any, kind: str) -> None:
        from humming.tune import get_heuristics_config

        self.layer = _repacked(weight)
        self.settings = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": kind})
        choose = functools.partial(get_heuristics_config, self.layer.humming_config, gemm_type=kind)
        self.tiles = functools.cache(lambda routes: choose(shape_m=routes))

    def prepared(self, x: torch.Tensor, **activation: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """After any activation and quantising, with the scales."""
        from humming.forward import may_process_input

        rows, by_group, by_token = may_process_input(self.layer.humming_config, x, **activation)
        return rows, by_token if by_group is None else by_group

    def __call__(
        self, rows: torch.Tensor, scales: torch.Tensor | None, routes: int, **order: Any
    ) -> torch.Tensor:
        out = rows.new_empty(routes, self.layer.shape_n, dtype=torch.bfloat16)
        configs = {"compute_config": self.settings, "tuning_config": json.dumps(self.tiles(routes))}
        return self.layer(rows, outputs=out, input_scale=scales, valid_shape_m=routes, **configs, **order)


def _repacked(weight: Any) -> Any:
    """The same codes. It keeps scales of more than a byte in bf16."""
    from humming.layer import HummingLayer
    from humming.schema import HummingInputSchema, HummingWeightSchema

    experts, outputs, inputs = weight.shape
    if inputs % weight.group_size:
        raise ValueError(f"Humming takes no partial group, and {weight.group_size} does not divide {inputs}.")
    gemm = HummingLayer(
        outputs,
        inputs,
        HummingWeightSchema(**_FORMATS[weight.format], weight_scale_group_size=weight.group_size),
        HummingInputSchema(a_dtype="float8e4m3" if weight.inputs else "bfloat16"),
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts,
        torch_dtype=torch.bfloat16,
    )
    parts = {"weight": weight.codes, "weight_scale": weight.scale, "weight_scale_2": weight.global_scale}
    for name, blank in list(gemm.named_parameters()):
        part = parts[name].view(blank.dtype) if parts[name].itemsize == 1 else parts[name].to(blank.dtype)
        setattr(gemm, name, torch.nn.Parameter(part.view(blank.shape), requires_grad=False))
    gemm.transform()
    return gemm
