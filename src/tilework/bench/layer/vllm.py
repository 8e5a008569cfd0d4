"""vLLM's layer, as shipped or with the best tiles known for it."""

import functools
from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights
from tilework.bench.layer.vllm_tiles import tuned_tiles
from tilework.bench.trials import quick_microseconds

_PRECISIONS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
_best_tiles: dict[tuple[Any, ...], dict[str, int]] = {}


def build_vllm(shape: Shape, weights: Weights, *, tuned: bool = False) -> Layer:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk, override_config

    precision, quant_config = _PRECISIONS.get(weights.down.dtype, "bf16"), _quant_config(weights)

    def run(x: torch.Tensor, logits: torch.Tensor, tiles: dict[str, int] | None = None) -> torch.Tensor:
        # None restores the shipped tiles, even after a tuned call that raised and left its own behind.
        with override_config(tiles):
            shares, ids, _ = fused_topk(x, logits, shape.k, renormalize=True)
            return fused_experts(x, weights.gate_up, weights.down, shares, ids, quant_config=quant_config)

    def microseconds(x: torch.Tensor, logits: torch.Tensor, tiles: dict[str, int]) -> float:
        # Rolled logits reach other experts, so that few tokens do not find their weights in L2.
        rolled = [logits.roll(shape.k * step, 1) for step in range(8 if len(x) <= 16 else 1)]
        run(x, logits, tiles)
        return quick_microseconds(lambda: [run(x, each, tiles) for each in rolled])

    def run_tuned(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        cell = (shape, len(x), precision, weights.has_blocks)
        if cell not in _best_tiles:
            known = tuned_tiles(*cell)
            timer = functools.partial(microseconds, x, logits)
            _best_tiles[cell] = known[0] if len(known) == 1 else min(known, key=timer)
        return run(x, logits, _best_tiles[cell])

    return run_tuned if tuned else run


def _quant_config(weights: Weights) -> Any:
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
