"""`tw.LowRank`, and the record of it that the layer's operators take."""

import math
from typing import NamedTuple

import torch

from tilework.runtime.checks import FLOATS, check_dtype, check_range, check_shape, check_tensor, check_type
from tilework.runtime.records import Described


class Adapter(NamedTuple):
    a: Described  # [experts, rank, inputs]
    b: Described  # [experts, outputs, rank]
    scale: float

    def check(self, name: str, experts: int | str, outputs: int | str, inputs: int | str) -> None:
        """`name` is "" or ends in a dot."""
        check_shape(f"{name}a", self.a, (experts, "rank", inputs))
        check_range(f"The rank of {name}a", self.a.shape[1], 1, 2**30)
        check_shape(f"{name}b", self.b, (self.a.shape[0], outputs, self.a.shape[1]))
        for part in ("a", "b"):
            check_dtype(name + part, getattr(self, part).dtype, FLOATS)
        if not -math.inf < self.scale < math.inf:
            raise ValueError(f"{name}scale is {self.scale}; it must be finite.")


class LowRank(torch.nn.Module):
    """A LoRA adapter for one projection of `Experts`. It adds `scale * b[e] @ a[e]` to expert e's weight.

    `a` is [experts, rank, in] and `b` is [experts, out, rank]. They multiply the activations, and are never
    merged into the weight. They may have any float dtype, and each call rounds them to that of its input.
    """

    a: torch.Tensor
    b: torch.Tensor

    def __init__(self, a: torch.Tensor, b: torch.Tensor, scale: float = 1.0) -> None:
        super().__init__()
        check_type("scale", scale, float)
        self.scale = float(scale)
        for name, tensor in (("a", a), ("b", b)):
            check_tensor(name, tensor, FLOATS)
            if isinstance(tensor, torch.nn.Parameter):
                setattr(self, name, tensor)
            else:  # wrapping it in a Parameter would cut its autograd history
                self.register_buffer(name, tensor)
        self.adapter().check("", "experts", "outputs", "inputs")

    def adapter(self) -> Adapter:
        return Adapter(self.a, self.b, float(self.scale))

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[1]}, scale={self.scale}"
