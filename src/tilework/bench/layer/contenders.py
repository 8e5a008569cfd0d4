"""Each implementation of the layer. Given a shape and its weights, it returns `layer(x, logits)`."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import tilework as tw
from tilework.bench.layer.cases import Layer, Shape, Weights
from tilework.bench.layer.deepgemm import build_deepgemm, import_deepgemm
from tilework.bench.layer.humming import build_humming, build_humming_grouped
from tilework.bench.layer.reference import plain_layer, plain_routing
from tilework.bench.layer.sonicmoe import build_sonicmoe
from tilework.bench.layer.triton_kernels import build_triton_kernels, import_triton_kernels
from tilework.bench.layer.vllm import build_vllm

Builder = Callable[[Shape, Weights], Layer]


def build_tilework(shape: Shape, weights: Weights, **options: Any) -> Layer:
    experts = weights.experts()
    return lambda x, logits: tw.moe_layer(x, logits, experts, shape.k, renormalize=True, **options)


def build_plain_pytorch(shape: Shape, weights: Weights) -> Layer:
    return lambda x, logits: plain_layer(x, logits, weights, shape.k)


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
    schemes: tuple[str, ...] = ("bf16",)  # "bf16" stands for any floats
    import_rest: Callable[[], None] = lambda: None  # what `module` imports only on first use


_VLLM_MODULE = "vllm.model_executor.layers.fused_moe"
_VLLM_SCHEMES = ("bf16", "int8", "fp8", "fp8-block")
_HUMMING_SCHEMES = ("int4", "mxfp4", "nvfp4", "mxfp4-fp8")
PEERS = {
    "vllm": Peer(build_vllm, _VLLM_MODULE, True, _VLLM_SCHEMES),
    "vllm-tuned": Peer(functools.partial(build_vllm, tuned=True), _VLLM_MODULE, True, _VLLM_SCHEMES),
    "sonicmoe": Peer(build_sonicmoe, "sonicmoe", needs_gpu=True),
    "transformers": Peer(build_transformers, "transformers.integrations.moe", needs_gpu=False),
    "humming": Peer(build_humming, "humming.layer", True, _HUMMING_SCHEMES),
    "humming-grouped": Peer(build_humming_grouped, "humming.layer", True, _HUMMING_SCHEMES),
    "triton-kernels": Peer(
        build_triton_kernels, _VLLM_MODULE, True, ("bf16", "mxfp4"), import_triton_kernels
    ),
    "deepgemm": Peer(build_deepgemm, _VLLM_MODULE, True, ("fp8-block",), import_deepgemm),
}
# Timed only when named: each is the price of an option, not a rival.
VARIANTS = {
    "batch-invariant": functools.partial(build_tilework, batch_invariant=True),
    "fast-sums": functools.partial(build_tilework, fast_sums=True),
}


def default_peers(scheme: str | None) -> list[str]:
    """A peer that takes no floats goes unmentioned in the schemes that it lacks."""
    return [name for name, peer in PEERS.items() if {"bf16", scheme} & set(peer.schemes)]


def find_peers(
    names: Iterable[str], device: torch.device, scheme: str | None = None
) -> tuple[dict[str, Builder], dict[str, str]]:
    """Split the named peers into those that can run here, and the others with the reason why not."""
    reasons = {name: None if name in VARIANTS else _why_absent(name, device, scheme) for name in names}
    present = {name: VARIANTS.get(name) or PEERS[name].build for name in reasons if reasons[name] is None}
    return present, {name: reason for name, reason in reasons.items() if reason is not None}


def _why_absent(name: str, device: torch.device, scheme: str | None) -> str | None:
    if name not in PEERS:
        raise ValueError(f"No peer is named {name}: try {', '.join([*PEERS, *VARIANTS])}.")
    peer = PEERS[name]
    if peer.needs_gpu and device.type != "cuda":
        return "it needs a GPU"
    if (scheme or "bf16") not in peer.schemes:
        return f"it is timed only in {', '.join(peer.schemes)}"
    package = peer.module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed"
    try:
        importlib.import_module(peer.module)
    except Exception as error:  # a build for another PyTorch fails in many ways
        return f"importing {package} raised {type(error).__name__}: {error}"
    try:
        peer.import_rest()
    except Exception as error:
        return f"importing it raised {type(error).__name__}: {error}"
    return None
