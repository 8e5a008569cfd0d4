"""What the backward pass of one set of experts computes."""

from dataclasses import dataclass
from typing import Any

import torch

from tilework.moe.weights import ExpertWeights
from tilework.ops.gemm.outer import is_transposed
from tilework.ops.sorting.problem import Sort
from tilework.runtime.buffer import Buffer
from tilework.runtime.limits import check_count
from tilework.runtime.problem import Problem, result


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
        """By name. That of a transposed tensor is computed transposed, so that both lie alike."""
        like: dict[str, Any] = {"x": self.x, "weights": self.weights} | self.experts.trained
        found = {}
        for place, name in enumerate(self.wanted.split()):
            own = like[name].mT if is_transposed(like[name]) else like[name]
            found[name] = result(place, own.shape, torch.float32 if name == "weights" else own.dtype)
        return found

    def wants(self, *names: str) -> bool:
        return any(name in names for name in self.wanted.split())

    def results(self) -> tuple[Buffer, ...]:
        return tuple(self.gradients.values())
