"""What a transformers model does differently once it has quantised experts: saving, counting, training."""

import functools
import math
import os
from typing import Any

from transformers import PreTrainedModel

from tilework.hf import _stored
from tilework.hf._experts import ModelExperts


class WithQuantizedExperts:
    """Mixed into the model's class. A method on the instance would be a cycle, which `del` does not free."""

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        # With an adapter, transformers saves only that. And this class's `from_pretrained` may open floats.
        if getattr(self, "_hf_peft_config_loaded", False) or not _holds_experts(self):
            _stock(type(self)).save_pretrained(self, save_directory, is_main_process, *rest, **keywords)
        elif is_main_process:
            _stored.save_into(self, save_directory, *rest, **keywords)

    def num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Each quantised weight counts as one, and scales do not."""
        layers = [each.traced() for each in self.modules() if isinstance(each, ModelExperts)]
        projections = [each for layer in layers for each in (layer.gate_up, layer.down) if not only_trainable]
        ours = sum(
            math.prod(each.weight.shape) + (0 if each.bias is None else each.bias.numel())
            for each in projections
        )
        return ours + _stock(type(self)).num_parameters(self, only_trainable, exclude_embeddings)

    @property
    def hqq_quantized(self: Any) -> bool:
        """PEFT's `prepare_model_for_kbit_training` alone reads this. It knows quantisers by name, and for
        any other would widen the model to float32 and leave checkpointing off."""
        return _holds_experts(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (_stock(type(self)),), self.__getstate__()


def adopt(model: PreTrainedModel) -> list[PreTrainedModel]:
    """Give the methods to each model in `model` that holds quantised experts, and return those."""
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    holders = [each for each in models if _holds_experts(each)]
    for each in holders:
        each.__class__ = _mixed(_stock(type(each)))
    return holders


def _holds_experts(model: PreTrainedModel) -> bool:
    return any(isinstance(each, ModelExperts) for each in model.modules())


def _stock(kind: type) -> Any:
    return next(each for each in kind.__mro__ if not issubclass(each, WithQuantizedExperts))


@functools.cache
def _mixed(stock: type) -> Any:
    """Under the same name and module, by which transformers finds a model's settings and source."""
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    return type(stock.__name__, (WithQuantizedExperts, stock), names)


def _blank(stock: type) -> Any:
    return object.__new__(_mixed(stock))
