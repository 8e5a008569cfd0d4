"""Experts as the layer's operators take them, and the rules that their tensors must keep."""

from typing import Any, NamedTuple

import torch

from tilework.formats import Packed, packed
from tilework.formats.weight import Weight
from tilework.moe.low_rank import Adapter
from tilework.runtime.buffer import dtype_name
from tilework.runtime.checks import FLOATS, INDICES, check_dtype, check_range, check_shape, check_shape_among
from tilework.runtime.limits import MOST_EXPERTS
from tilework.runtime.records import Described

_OF_FLOATS = ("gate_up", "down", "gate_up_bias", "down_bias")
TENSORS = (
    *_OF_FLOATS,
    "gate_up_scale",
    "down_scale",
    "gate_up_smooth",
    "down_smooth",
)  # `Experts`' arguments
TRAINED = (
    *_OF_FLOATS,
    "gate_up_lora",
    "gate_up_lora_b",
    "down_lora",
    "down_lora_b",
)  # as operators name them


class Projection(NamedTuple):
    weight: Packed  # [experts, outputs, inputs]
    bias: Described | None = None
    smooth: Described | None = None  # multiplies the input before it is quantised
    order: Described | None = None  # [experts, inputs]: the input that each column of the weight multiplies
    lora: Adapter | None = (
        None  # gate_up's takes the tokens as they come, and down's the smoothed activations
    )

    @property
    def has_inputs_by_expert(self) -> bool:
        """Whether each route needs its own copy of its token."""
        return self.order is not None or self.smooths_by_expert

    @property
    def smooths_by_expert(self) -> bool:
        return self.smooth is not None and self.smooth.ndim == 2

    def cast(self, dtype: torch.dtype) -> "Projection":
        return self if self.weight.is_quantized else self._replace(weight=Packed(self.weight.codes.to(dtype)))

    def arguments(self, name: str) -> dict[str, Any]:
        """Those that give an `Experts` this projection. What its keywords can express needs no Weight."""
        weight = self.weight
        is_plain = weight.settings == packed(weight.codes).settings
        parts = (weight.codes, weight.scale) if is_plain else (Weight.of(weight), None)
        names = [name + end for end in ("", "_scale", "_bias", "_smooth")]
        ordered = {} if self.order is None else {f"{name}_order": self.order}
        return dict(zip(names, (*parts, self.bias, self.smooth), strict=True)) | ordered

    def check(self, name: str) -> None:
        weight, bias, smooth, order, lora = self
        experts, outputs, inputs = weight.shape
        weight.kind.check(weight, lambda part: name if part == "codes" else f"{name}_{part}")
        if bias is not None:
            check_dtype(f"{name}_bias", bias.dtype, FLOATS)
            check_shape(f"{name}_bias", bias, (experts, outputs))
        if smooth is not None:
            if weight.inputs is None:
                kind = (
                    "weight-only" if weight.is_quantized else f"{dtype_name(weight.codes.dtype)}, not 8-bit"
                )
                raise ValueError(f"{name}_smooth is given, but {name} is {kind}; multiply it into {name}.")
            check_dtype(f"{name}_smooth", smooth.dtype, FLOATS)
            check_shape_among(f"{name}_smooth", smooth, [(inputs,), (experts, inputs)])
        if order is not None:
            if name != "gate_up" or not weight.is_quantized or weight.inputs is not None:
                raise ValueError(f"{name}_order is given, but only a weight-only gate_up can have one.")
            check_dtype(f"{name}_order", order.dtype, INDICES)
            check_shape(f"{name}_order", order, (experts, inputs))
        if lora is not None:
            lora.check(f"{name}_lora.", experts, outputs, inputs)


class ExpertWeights(NamedTuple):
    activation: str  # traced
    gate_up: Projection
    down: Projection
    gated: bool
    interleaved: bool
    derivative: str = ""  # of the activation. With it, a call keeps what a backward pass needs

    @property
    def sizes(self) -> tuple[int, ...]:
        """Experts, hidden and intermediate."""
        return self.down.weight.shape

    @property
    def is_quantized(self) -> bool:
        return self.gate_up.weight.is_quantized or self.down.weight.is_quantized

    @property
    def pairing(self) -> str:
        return "none" if not self.gated else "interleaved" if self.interleaved else "halves"

    @property
    def trained(self) -> dict[str, Any]:
        """By name, the tensors that may have gradients. Codes have none, and only adapters add factors."""
        gate_up, down = self.gate_up, self.down
        weights = {"gate_up": gate_up.weight.codes, "down": down.weight.codes}
        tensors = weights | {"gate_up_bias": gate_up.bias, "down_bias": down.bias}
        for name, lora in (("gate_up", gate_up.lora), ("down", down.lora)):
            if lora is not None:
                tensors |= {f"{name}_lora": lora.a, f"{name}_lora_b": lora.b}
        return tensors

    @property
    def is_adapted(self) -> bool:
        return self.gate_up.lora is not None or self.down.lora is not None

    def adapted(self, gate_up: Adapter | None, down: Adapter | None) -> "ExpertWeights":
        """With adapters of the original channels. The layer stores activations already smoothed."""
        if down is not None and self.down.smooth is not None:
            down.check("down_lora.", *self.sizes)
            down = down._replace(a=down.a / self.down.smooth.float().unsqueeze(-2))
        return self._replace(gate_up=self.gate_up._replace(lora=gate_up), down=self.down._replace(lora=down))

    def rows_of(self, channels: torch.Tensor) -> torch.Tensor:
        """The rows of gate_up that make these intermediate channels [..., n], paired as its own are."""
        if self.interleaved:
            return torch.stack([2 * channels, 2 * channels + 1], -1).flatten(-2)
        return torch.cat([channels, channels + self.sizes[2]], -1) if self.gated else channels

    def arguments(self, activation: Any) -> dict[str, Any]:
        """Those that make an `Experts` of these tensors."""
        tensors = self.gate_up.arguments("gate_up") | self.down.arguments("down")
        return tensors | {"activation": activation, "gated": self.gated, "interleaved": self.interleaved}

    def everyones_routes(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and ids that make shared experts a layer like any other: each token visits them all."""
        ids = torch.arange(self.sizes[0], dtype=torch.int32, device=x.device).repeat(x.shape[0], 1)
        return x.new_ones(ids.shape), ids

    def cast(self, dtype: torch.dtype) -> "ExpertWeights":
        return self._replace(gate_up=self.gate_up.cast(dtype), down=self.down.cast(dtype))

    def check(self) -> None:
        check_shape("down", self.down.weight, ("experts", "hidden", "intermediate"))
        experts, hidden, intermediate = self.sizes
        check_range("The number of experts in down", experts, 0, MOST_EXPERTS)
        check_shape(
            "gate_up", self.gate_up.weight, (experts, intermediate * (2 if self.gated else 1), hidden)
        )
        self.gate_up.check("gate_up")
        if not self.is_quantized:
            check_dtype("down", self.down.weight.codes.dtype, self.input_dtypes)
        self.down.check("down")
        if self.interleaved and not self.gated:
            raise ValueError(
                "interleaved is True, but ungated experts have no gate to interleave; leave it False."
            )

    @property
    def input_dtypes(self) -> tuple[torch.dtype, ...]:
        """A projection in floats takes only its own."""
        weights = (self.gate_up.weight, self.down.weight)
        return tuple(each.codes.dtype for each in weights if not each.is_quantized)[:1] or FLOATS


def projection(
    name: str, weight: Any, bias: Any = None, scale: Any = None, smooth: Any = None, order: Any = None
) -> Projection:
    """From `Experts`' arguments."""
    if not isinstance(weight, Weight):
        return Projection(packed(weight, scale), bias, smooth, order)
    if scale is not None:
        raise ValueError(f"{name}_scale is given, but {name} is a Weight, which has its own; leave it out.")
    return Projection(weight.packed(), bias, smooth, order)


def check_permutations(name: str, orders: torch.Tensor) -> None:
    """This reads the tensor, so it runs only when experts are made."""
    count = orders.shape[-1]
    if (orders.sort().values != torch.arange(count, device=orders.device)).any():
        raise ValueError(f"Each row of {name} must hold every number from 0 to {count - 1} once.")
