"""vLLM's layer, as shipped or with the best tiles known for it."""

from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights
from tilework.bench.layer.choosing import at_its_best
from tilework.bench.layer.vllm_tiles import tuned_tiles

_PRECISIONS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def build_vllm(shape: Shape, weights: Weights, *, tuned: bool = False) -> Layer:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk, override_config

    precision, config = _PRECISIONS.get(weights.down.dtype, "bf16"), quant_config(weights)

    def run(x: torch.Tensor, logits: torch.Tensor, tiles: dict[str, int] | None = None) -> torch.Tensor:
        # None restores the shipped tiles, even after a tuned call that raised and left its own behind.
        with override_config(tiles):
            shares, ids, _ = fused_topk(x, logits, shape.k, renormalize=True)
            return fused_experts(x, weights.gate_up, weights.down, shares, ids, quant_config=config)

    def choices(tokens: int) -> list[dict[str, int] | None]:
        known = tuned_tiles(shape, tokens, precision, weights.has_blocks)
        # The shipped tiles take part in a search, so that it cannot end on slower ones.
        return [*known] if len(known) == 1 else [*known, None]

    return at_its_best(run, choices, shape, ("vllm", precision, weights.has_blocks)) if tuned else run


def quant_config(weights: Weights) -> Any:
    if weights.down_scale is None:
        return None
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

    return FusedMoEQuantConfig.make(
        weights.down.dtype,
        per_act_token_quant=not weights.has_blocks,
        per_out_ch_quant=not weights.has_blocks,
        block_shape=[128, 128] if weights.has_blocks else None,
        w1_scale=weights.gate_up_scale,
        w2_scale=weights.down_scale,
    )
