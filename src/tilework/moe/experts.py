"""A layer's experts: their weights and their activation."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F

from tilework.formats.weight import KeepsDtypes, Weight
from tilework.moe.low_rank import LowRank
from tilework.moe.quantize import Statistics, quantized
from tilework.moe.weights import TENSORS, ExpertWeights, check_permutations, projection
from tilework.pointwise import trace
from tilework.runtime import private
from tilework.runtime.checks import check_type


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


# What tracing it gives. It captures nothing, so the default needs no check for changes on each call.
_SWIGLU = (
    "v0: float32 = input(); v1: float32 = input(); "
    "v2: float32 = silu(v0); v3: float32 = mul(v2, v1); return v3"
)


class Experts(KeepsDtypes):
    """Expert e computes `down[e] @ activation(gate_up[e] @ x + gate_up_bias[e]) + down_bias[e]`.

    `gate_up` is [experts, 2 * intermediate, hidden], its gate rows first or, if `interleaved`, at the even
    places. `down` is [experts, hidden, intermediate]. Both may have any strides, and neither is copied.
    Either may be a quantised `Weight`, in any format.

    `activation(gate, up)` is any elementwise PyTorch function, SwiGLU by default. With `gated=False`,
    `gate_up` is [experts, intermediate, hidden] and the function takes one argument, SiLU by default.

    Bare int8 and float8_e4m3fn tensors come with scales that multiply them: one for each output, one for each
    128 x 128 block, or one for each 128 inputs of an output. A projection's input is multiplied by its
    smoothing, [inputs] or [experts, inputs], and quantised as the layer runs. These tensors keep their
    dtypes when the module is cast.

    With `gate_up_order` [experts, hidden], column j of a weight-only `gate_up[e]` multiplies input
    `gate_up_order[e, j]`. That is GPTQ's act-order, which scatters each group of scales over the inputs.

    `gate_up_lora` and `down_lora` are adapters. They refer to the original inputs, whatever the smoothing or
    the order. They can be replaced, or set to None, at any time.
    """

    gate_up: Any  # a Tensor or a Weight, as it was given
    down: Any
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    gate_up_scale: torch.Tensor | None
    down_scale: torch.Tensor | None
    gate_up_smooth: torch.Tensor | None
    down_smooth: torch.Tensor | None
    gate_up_order: torch.Tensor | None
    gate_up_lora: LowRank | None
    down_lora: LowRank | None

    def __init__(
        self,
        gate_up: torch.Tensor | Weight,
        down: torch.Tensor | Weight,
        *,
        activation: Callable[..., torch.Tensor] | None = None,
        gated: bool = True,
        interleaved: bool = False,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        gate_up_scale: torch.Tensor | None = None,
        down_scale: torch.Tensor | None = None,
        gate_up_smooth: torch.Tensor | None = None,
        down_smooth: torch.Tensor | None = None,
        gate_up_order: torch.Tensor | None = None,
        gate_up_lora: LowRank | None = None,
        down_lora: LowRank | None = None,
    ) -> None:
        super().__init__()
        check_type("gated", gated, bool)
        check_type("interleaved", interleaved, bool)
        if activation is not None and not callable(activation):
            raise TypeError(
                f"activation is {activation!r}; pass a function, such as torch.nn.functional.gelu."
            )
        self.activation = activation if activation is not None else swiglu if gated else F.silu
        self.gated, self.interleaved = gated, interleaved
        extras = (gate_up_bias, down_bias, gate_up_scale, down_scale, gate_up_smooth, down_smooth)
        for name, tensor in zip(TENSORS, (gate_up, down, *extras), strict=True):
            if name not in ("gate_up", "down"):
                check_type(name, tensor, torch.Tensor, optional=True)
            elif not isinstance(tensor, torch.Tensor | Weight):
                raise TypeError(f"{name} is of type {type(tensor).__name__}; pass a Tensor or a tw.Weight.")
            if isinstance(tensor, torch.nn.Parameter | Weight):
                setattr(self, name, tensor)
            else:  # wrapping it in a Parameter would cut its autograd history
                self.register_buffer(name, tensor)
        check_type("gate_up_order", gate_up_order, torch.Tensor, optional=True)
        self.register_buffer("gate_up_order", gate_up_order)
        check_type("gate_up_lora", gate_up_lora, LowRank, optional=True)
        check_type("down_lora", down_lora, LowRank, optional=True)
        self.gate_up_lora, self.down_lora = gate_up_lora, down_lora
        self.traced().check()  # a function which cannot be fused is refused here too
        if gate_up_order is not None and not gate_up_order.is_meta:
            check_permutations("gate_up_order", gate_up_order)

    def traced(self) -> ExpertWeights:
        """The experts as they are now: tensors, and what the activation captures, may have changed."""
        own = private.own_tensors(self)  # far quicker than a Module's attributes
        parts: list[Any] = [own[name] if name in own else getattr(self, name) for name in TENSORS]
        first, second, first_bias, second_bias, first_scale, second_scale, first_smooth, second_smooth = parts
        order = own.get("gate_up_order")  # which an older pickle lacks
        gate_up = projection("gate_up", first, first_bias, first_scale, first_smooth, order)
        down = projection("down", second, second_bias, second_scale, second_smooth)
        weights = ExpertWeights(self._traced_activation(), gate_up, down, self.gated, self.interleaved)
        first, second = self.gate_up_lora, self.down_lora
        if first is None and second is None:
            return weights
        check_type("gate_up_lora", first, LowRank, optional=True)
        check_type("down_lora", second, LowRank, optional=True)
        return weights.adapted(*(None if each is None else each.adapter() for each in (first, second)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle has no adapters."""
        super().__setstate__(state)
        for name in ("gate_up_lora", "down_lora"):
            if not hasattr(self, name):
                setattr(self, name, None)

    def _traced_activation(self) -> str:
        if self.activation is swiglu and self.gated:
            return _SWIGLU
        return trace(self.activation, (torch.float32,) * (1 + self.gated))

    def traced_derivative(self) -> str:
        return trace(self.activation, (torch.float32,) * (1 + self.gated), derivative=True)

    def with_derivative(self, traced: ExpertWeights) -> ExpertWeights:
        """Quantised experts often run in grad mode only by the way, so they need none until backward."""
        try:
            return traced._replace(derivative=self.traced_derivative())
        except (TypeError, ValueError):
            if traced.is_quantized:
                return traced
            raise

    def quantize(
        self,
        scheme: str = "int8",
        stats: Statistics | None = None,
        alpha: float = 0.5,
        *,
        per_expert: bool = False,
        group_size: int | None = None,
        zero_point: bool = False,
    ) -> "Experts":
        """New experts. "int8", "fp8", "fp8-block" and "mxfp4-fp8" quantise the activations too, as the layer
        runs. "bf12", "int8-weights", "fp8-weights", "int4", "mxfp4" and "nvfp4" do not. `group_size` inputs
        share a scale: by default all in 8 bits, and 128 in int4, which alone may have a `zero_point`.

        With `stats`, a Calibration, a share `alpha` of each input channel's range first moves into the
        weights, if the activations are quantised. All experts smooth a token alike, so that it is quantised
        once, unless `per_expert`. int4 instead rounds most closely the weights whose inputs are largest.

        Any adapters are shared with the new experts, and not merged.
        """
        rounded = quantized(self.traced(), scheme, stats, alpha, per_expert, group_size, zero_point)
        adapters: dict[str, Any] = {"gate_up_lora": self.gate_up_lora, "down_lora": self.down_lora}
        return Experts(**rounded.arguments(self.activation) | adapters)

    def exact(self) -> Iterable[torch.Tensor | None]:
        for name in ("gate_up", "down"):
            scale = getattr(self, f"{name}_scale")
            yield from (
                None if scale is None else getattr(self, name),
                scale,
                getattr(self, f"{name}_smooth"),
            )

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down.shape
        return f"{experts=}, {hidden=}, {intermediate=}, gated={self.gated}, interleaved={self.interleaved}"
