"""The layer's shapes, their random weights, and what a call has to cost."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tilework as tw
from tilework.runtime.limits import MOST_EXPERTS

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of x and logits


class Weights(NamedTuple):
    gate_up: Any  # [E, 2I, H], gate rows first. A Tensor, or a tw.Weight
    down: Any  # [E, H, I]
    gate_up_scale: torch.Tensor | None = None  # for 8-bit tensors: [E, 2I, 1], or one for each block
    down_scale: torch.Tensor | None = None

    @property
    def has_blocks(self) -> bool:
        return self.down_scale is not None and self.down_scale.shape[1] != self.down.shape[1]

    @property
    def inputs(self) -> torch.dtype | None:
        """What the activations are quantised to."""
        return self.down.dtype if self.down_scale is not None else getattr(self.down, "inputs", None)

    def experts(self) -> tw.Experts:
        return tw.Experts(**self._asdict())


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    k: int
    hidden: int
    intermediate: int
    skew: float = 0.0  # the expert of rank r is wanted in proportion to r ** -skew

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden * self.intermediate

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.experts * self.expert_parameters * dtype.itemsize

    def flops(self, tokens: int) -> int:
        return 2 * tokens * self.k * self.expert_parameters

    def bound_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """A call's two intermediates and its output."""
        return tokens * (self.k * self.intermediate + self.k * self.hidden + self.hidden) * dtype.itemsize

    def random_logits(self, tokens: int, generator: torch.Generator) -> torch.Tensor:
        logits = torch.empty(tokens, self.experts, dtype=torch.float32, device=generator.device)
        if not self.skew:
            logits.normal_(generator=generator)
            # Some peers break a near tie either way, so the chosen are set a little apart.
            best, chosen = logits.topk(self.k)
            return logits.scatter_(1, chosen, best + 1e-3)
        # With Gumbel noise, the k largest are k draws without replacement.
        ranks = torch.randperm(self.experts, generator=generator, device=generator.device) + 1
        return -self.skew * ranks.log() - logits.exponential_(generator=generator).log()

    def random_weights(self, dtype: torch.dtype, generator: torch.Generator) -> Weights:
        def projection(outputs: int, inputs: int) -> torch.Tensor:
            weight = torch.empty(self.experts, outputs, inputs, dtype=dtype, device=generator.device)
            return weight.normal_(std=inputs**-0.5, generator=generator)

        return Weights(
            projection(2 * self.intermediate, self.hidden), projection(self.hidden, self.intermediate)
        )


def rounded(weights: Weights, scheme: str) -> Weights:
    """Every contender gets these same codes, and the reference works from them too."""
    experts = weights.experts().quantize(scheme)
    scales = (
        None if each is None else torch.atleast_3d(each)
        for each in (experts.gate_up_scale, experts.down_scale)
    )
    return Weights(experts.gate_up, experts.down, *scales)


SHAPES = {
    shape.name: shape
    for shape in (
        Shape("mixtral", 8, 2, 4096, 14336),  # Mixtral-8x7B
        Shape("qwen3", 128, 8, 2048, 768),  # Qwen3-30B-A3B
        Shape("olmoe", 64, 8, 2048, 1024),  # OLMoE-1B-7B
        Shape("dsv3", 256, 8, 7168, 256),  # one of DeepSeek-V3's eight tensor-parallel shards
        Shape("gptoss", 32, 4, 2880, 2880),  # gpt-oss-20b, here with plain SwiGLU
        Shape("granite", 32, 8, 1024, 512),  # Granite-3.1-1B-A400M
    )
}

DEFAULT_MODELS = {"cuda": ("mixtral", "qwen3", "olmoe", "dsv3"), "cpu": ("granite",)}
DEFAULT_TOKENS = {"cuda": (1, 16, 128, 1024, 8192), "cpu": (1, 16, 128)}


def parse_shape(text: str) -> Shape:
    """One of SHAPES, four sizes such as 72x4x1024x352, or a model's Hub name, folder or config.json."""
    if text in SHAPES:
        return SHAPES[text]
    if re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", text):
        experts, k, hidden, intermediate = map(int, text.split("x"))
        return _checked(Shape(text, experts, k, hidden, intermediate))
    if re.fullmatch(r"[\w.-]+/[\w.-]+", text) or Path(text).exists():
        from tilework.hf._shapes import layer_sizes

        return _checked(Shape(text, *layer_sizes(text)))
    raise ValueError(
        f"No model is named {text}: try {', '.join(SHAPES)}, a name on the Hub or a config.json, "
        "or give experts, top-k, hidden and intermediate sizes, as in 72x4x1024x352."
    )


def _checked(shape: Shape) -> Shape:
    if not 1 <= shape.k <= shape.experts:
        raise ValueError(f"{shape.name} sends each token to {shape.k} experts, but has only {shape.experts}.")
    if shape.experts > MOST_EXPERTS:
        raise ValueError(f"{shape.name} has {shape.experts} experts, and Tilework takes {MOST_EXPERTS}.")
    return shape


def interleaved(gate_up: torch.Tensor) -> torch.Tensor:
    """Each gate's row beside its up's, as some peers take them."""
    return gate_up.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
