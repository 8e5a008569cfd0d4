"""A layer's experts: their weights and their activation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tilework.moe.problem import check_experts
from tilework.pointwise import trace
from tilework.runtime.checks import check_type


class ExpertWeights(NamedTuple):
    """Experts as the layer's operators take them."""

    gate_up: torch.Tensor
    down: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    activation: str  # traced
    gated: bool
    interleaved: bool


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


class Experts(torch.nn.Module):
    """Expert e computes `down[e] @ activation(gate_up[e] @ x + gate_up_bias[e]) + down_bias[e]`.

    `gate_up` is [experts, 2 * intermediate, hidden], its gate rows first or, if `interleaved`, at the even
    places. `down` is [experts, hidden, intermediate]. Both may have any strides, and neither is copied.

    `activation(gate, up)` is any elementwise PyTorch function, SwiGLU by default. With `gated=False`,
    `gate_up` is [experts, intermediate, hidden] and the function takes one argument, SiLU by default.
    """

    gate_up: torch.Tensor
    down: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    def __init__(
        self,
        gate_up: torch.Tensor,
        down: torch.Tensor,
        *,
        activation: Callable[..., torch.Tensor] | None = None,
        gated: bool = True,
        interleaved: bool = False,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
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
        tensors = {"gate_up": gate_up, "down": down, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
        for name, tensor in tensors.items():
            check_type(name, tensor, torch.Tensor, optional=name.endswith("bias"))
            if isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, tensor)
            else:  # wrapping it in a Parameter would cut its autograd history
                self.register_buffer(name, tensor)
        check_experts(gate_up, down, gate_up_bias, down_bias, gated, interleaved)
        self.traced()  # so that a function which cannot be fused is refused here

    def traced(self) -> ExpertWeights:
        """The experts as they are now: tensors, and what the activation captures, may have changed."""
        inputs = (torch.float32, torch.float32) if self.gated else (torch.float32,)
        activation = trace(self.activation, inputs)
        return ExpertWeights(
            self.gate_up,
            self.down,
            self.gate_up_bias,
            self.down_bias,
            activation,
            self.gated,
            self.interleaved,
        )

    def extra_repr(self) -> str:
        experts, hidden, intermediate = self.down.shape
        return f"{experts=}, {hidden=}, {intermediate=}, gated={self.gated}, interleaved={self.interleaved}"
