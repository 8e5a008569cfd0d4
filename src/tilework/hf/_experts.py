"""The module that takes the place of a model's experts once they are quantised."""

from typing import Any

import torch

from tilework.moe.api import fused_moe, run_experts
from tilework.moe.experts import Experts
from tilework.moe.low_rank import Adapter
from tilework.moe.weights import ExpertWeights
from tilework.pointwise import Program
from tilework.runtime.gradients import wants_gradients


class ModelExperts(Experts):
    """Holds the activation as it was traced, so that the module it came from can be freed.

    If act-order has moved the intermediate channels, `channels` [experts, intermediate] says which of the
    original model's each is. The layer does not need that, but whatever was trained for the original does.
    So does it need `is_split`: the original interleaves gate and up, and these experts hold them in halves.
    """

    channels: torch.Tensor | None
    is_split = False  # which an older pickle lacks

    def __init__(self, weights: ExpertWeights, channels: torch.Tensor | None = None, **replaced: Any) -> None:
        self._program = weights.activation
        super().__init__(**weights.arguments(Program.parse(weights.activation)) | replaced)
        self.register_buffer("channels", channels)
        self.num_experts = weights.sizes[0]
        self.is_split = weights.interleaved and not self.interleaved

    def _traced_activation(self) -> str:
        return self._program

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        gate_up_lora: Adapter | None = None,
        down_lora: Adapter | None = None,
    ) -> torch.Tensor:
        if gate_up_lora is None and down_lora is None:
            total = fused_moe(hidden_states, self, top_k_weights, top_k_index)
        else:
            experts = self.traced().adapted(
                gate_up_lora and self.placed("gate_up", gate_up_lora),
                down_lora and self.placed("down", down_lora),
            )
            if wants_gradients(hidden_states, top_k_weights, *experts.trained.values()):
                experts = self.with_derivative(experts)
            total = run_experts(hidden_states, experts, top_k_weights, top_k_index)[0]
        # Under autocast too, a model's experts give the dtype that they took.
        return total if total.dtype == hidden_states.dtype else total.to(hidden_states.dtype)

    def placed(self, role: str, adapter: Adapter) -> Adapter:
        """An adapter of the original's projection, with its intermediate channels where these are."""
        channels = None if self.channels is None else self.channels.long()
        if role == "down":
            return adapter if channels is None else adapter._replace(a=_taken(adapter.a, channels, 2))
        b = adapter.b
        if self.is_split:
            b = torch.cat([b[:, 0::2], b[:, 1::2]], 1)
        return adapter._replace(b=b if channels is None else _taken(b, self.traced().rows_of(channels), 1))


def _taken(factor: torch.Tensor, places: torch.Tensor, dim: int) -> torch.Tensor:
    return factor.gather(dim, places.unsqueeze(3 - dim).expand_as(factor))


def text_experts_names(model: Any) -> list[str]:
    """Without any that a vision tower has."""
    inner = set(model.get_decoder().modules())
    return [name for name in experts_names(model) if model.get_submodule(name) in inner]


def experts_names(model: torch.nn.Module) -> list[str]:
    """The modules that have transformers' experts hook, or have replaced one, in the model's order."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, ModelExperts) or hasattr(module, "is_concatenated")
    ]
