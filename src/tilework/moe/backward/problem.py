"""What the backward pass of one set of experts computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tilework.moe.weights import ExpertWeights
from tilework.ops.gemm.outer import is_transposed
from tilework.ops.sorting.problem import Sort
from tilework.runtime.buffer import Buffer
from tilework.runtime.limits import check_count
from tilework.runtime.problem import Problem, result

_EXPERTS_LAST = 1, 2, 0


@dataclass(frozen=True)
class BackwardProblem(Problem):
    """There is at least one expert and one route. All but x, ids and the experts' tensors are contiguous."""

    upstream: Buffer  # [tokens, hidden]
    x: Buffer
    experts: ExpertWeights  # if the routing weights' gradient is wanted, down's bias has the dtype of x
    weights: Buffer  # [tokens, k]
    ids: Buffer  # they index `experts` directly
    kept: Buffer  # [tokens, k, outputs of gate_up]: the activation's arguments, side by side
    # [tokens, k, 2], in the dtype of x: each route's weight, and a one. They are the inputs of the biases.
    shares: Buffer | None
    wanted: str  # among x, weights and `weights.TRAINED`, with spaces between. The results follow this order

    by_token = ("upstream", "x", "weights", "ids", "kept", "shares")

    def __post_init__(self) -> None:
        for name, gradient in self.gradients.items():
            if gradient.ndim == 3:
                check_count(f"rows in the gradient of {name}", gradient.shape[0] * gradient.shape[1])

    @property
    def sort(self) -> Sort:
        return Sort(self.ids, self.experts.sizes[0])

    @property
    def gradients(self) -> dict[str, Buffer]:
        """By name, where the kernels write them: in a result, or in workspace if `copies` lists it."""
        return {name: written for name, written, _ in self._places()}

    @property
    def copies(self) -> list[tuple[Buffer, Buffer]]:
        """From workspace to a result."""
        return [(written, out.permute(2, 0, 1)) for _, written, out in self._places() if written is not out]

    def _places(self) -> Iterator[tuple[str, Buffer, Buffer]]:
        like: dict[str, Any] = {"x": self.x, "weights": self.weights} | self.experts.trained
        for place, name in enumerate(self.wanted.split()):
            own, axes = like[name], axes_in_memory(name, like[name])
            out = result(place, own.permute(*axes).shape, torch.float32 if name == "weights" else own.dtype)
            # A block sums for one expert, so its stores would each touch a sector of their own.
            is_staged = axes == _EXPERTS_LAST
            yield name, Buffer.dense(f"gradient of {name}", own.shape, own.dtype) if is_staged else out, out

    def wants(self, *names: str) -> bool:
        return any(name in names for name in self.wanted.split())

    def results(self) -> tuple[Buffer, ...]:
        return tuple(out for *_, out in self._places())


def axes_in_memory(name: str, tensor: torch.Tensor | Buffer) -> tuple[int, ...]:
    """A gradient's result has its axes in this order. So it lies as its tensor does, and is not copied."""
    if is_transposed(tensor):
        return 0, 2, 1
    strides = tensor.strides if isinstance(tensor, Buffer) else tensor.stride()
    is_pefts_b = name.endswith("lora_b") and strides[0] == 1 and tensor.shape[0] > 1
    return _EXPERTS_LAST if is_pefts_b else tuple(range(tensor.ndim))


def shaped_like(name: str, tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A result, viewed in its tensor's shape."""
    axes = axes_in_memory(name, tensor)
    return out.permute(2, 0, 1) if axes == _EXPERTS_LAST else out.mT if axes == (0, 2, 1) else out
