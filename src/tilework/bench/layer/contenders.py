"""Each implementation of the layer. Given a shape and its weights, it returns `layer(x, logits)`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import tilework as tw
from tilework.bench.layer.cases import Shape, Weights
from tilework.bench.layer.reference import plain_layer, plain_routing
from tilework.bench.layer.vllm_tiles import tuned_tiles

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Builder = Callable[[Shape, Weights], Layer]

_PRECISIONS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def build_tilework(shape: Shape, weights: Weights) -> Layer:
    experts = tw.Experts(**weights._asdict())
    return lambda x, logits: tw.moe_layer(x, logits, experts, shape.k, renormalize=True)


def build_plain_pytorch(shape: Shape, weights: Weights) -> Layer:
    return lambda x, logits: plain_layer(x, logits, weights, shape.k)


def build_vllm(shape: Shape, weights: Weights, *, tuned: bool = False) -> Layer:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk, override_config

    precision, quant_config = _PRECISIONS.get(weights.down.dtype, "bf16"), _vllm_quant_config(weights)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        # None restores the shipped tiles, even after a tuned call that raised and left its own behind.
        with override_config(
            tuned_tiles(shape.name, len(x), precision, weights.has_blocks) if tuned else None
        ):
            shares, ids, _ = fused_topk(x, logits, shape.k, renormalize=True)
            return fused_experts(x, weights.gate_up, weights.down, shares, ids, quant_config=quant_config)

    return layer


def _vllm_quant_config(weights: Weights) -> Any:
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


def build_transformers(shape: Shape, weights: Weights) -> Layer:
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation
    class StockExperts(torch.nn.Module):
        def __init__(self, config: SimpleNamespace) -> None:
            super().__init__()
            self.num_experts = shape.experts
            self.gate_up_proj, self.down_proj = weights.gate_up, weights.down
            self.act_fn = torch.nn.SiLU()

    experts = StockExperts(SimpleNamespace(_experts_implementation="grouped_mm"))

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        shares, ids = plain_routing(logits, shape.k)
        # Some families keep routing weights in fp32; narrowing them, as Qwen3 does, is the faster way.
        return experts(x, ids, shares.to(x.dtype))

    return layer


class Peer(NamedTuple):
    build: Builder
    module: str
    needs_gpu: bool
    has_eight_bits: bool = True


_VLLM_MODULE = "vllm.model_executor.layers.fused_moe"
PEERS = {
    "vllm": Peer(build_vllm, _VLLM_MODULE, needs_gpu=True),
    "vllm-tuned": Peer(functools.partial(build_vllm, tuned=True), _VLLM_MODULE, needs_gpu=True),
    "transformers": Peer(
        build_transformers, "transformers.integrations.moe", needs_gpu=False, has_eight_bits=False
    ),
}


def find_peers(
    names: Iterable[str], device: torch.device, scheme: str | None = None
) -> tuple[dict[str, Builder], dict[str, str]]:
    """Split the named peers into those that can run here, and the others with the reason why not."""
    reasons = {name: _why_absent(name, device, scheme) for name in names}
    present = {name: PEERS[name].build for name, reason in reasons.items() if reason is None}
    return present, {name: reason for name, reason in reasons.items() if reason is not None}


def _why_absent(name: str, device: torch.device, scheme: str | None) -> str | None:
    if name not in PEERS:
        raise ValueError(f"No peer is named {name}: try {', '.join(PEERS)}.")
    peer = PEERS[name]
    if peer.needs_gpu and device.type != "cuda":
        return "it needs a GPU"
    if scheme and not peer.has_eight_bits:
        return "it is timed only in bf16"
    package = peer.module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed"
    try:
        importlib.import_module(peer.module)
    except Exception as error:  # a build for another PyTorch fails in many ways
        return f"importing {package} raised {type(error).__name__}: {error}"
    return None
