"""The transformers quantiser, which every quantised model passes through as it loads.

Before the weights load, a layer's experts give way to a stand-in of their final size, so that a `device_map`
plans with that. transformers loads the rest. Then the experts arrive, a layer at a time, where it put their
stand-in. They are not WeightConverters, since the shapes of their parts depend on the values.
"""

import copy
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilework.formats import SCHEMES
from tilework.formats.weight import rounded
from tilework.hf import _stored
from tilework.hf._errors import within
from tilework.hf._experts import ModelExperts, experts_names
from tilework.hf._files import MARK, read_tensors
from tilework.hf._hook import ExpertsModule, read_experts
from tilework.hf._model import adopt
from tilework.hf._places import PROJECTIONS
from tilework.moe.quantize import quantized

_STAND_IN = "experts_to_come"


class Arriving(Protocol):
    """One layer's experts, still in their files."""

    def packed_bytes(self) -> int | None:
        """None if they will be floats."""

    def arrive(self, module: ExpertsModule, device: torch.device) -> ModelExperts | None:
        """Experts to replace `module`, or None if it has been filled with floats."""


@register_quantization_config("tilework")
class TileworkConfig(QuantizationConfigMixin):
    """`from_pretrained` gives it a folder's `recipe`. `load` gives the `layers` and any `scheme` instead."""

    def __init__(self, **recipe: Any) -> None:
        self.quant_method, self.recipe = "tilework", recipe
        self.layers: dict[str, Arriving] | None = None
        self.scheme: str | None = None

    def __deepcopy__(self, memo: Any) -> "TileworkConfig":
        return self  # `layers` hold the checkpoint's tensors

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.recipe) | {"quant_method": self.quant_method}

    def get(self, name: str, default: Any = None) -> Any:
        """transformers takes a configuration's for a dict, when it is given as `config`."""
        return self.to_dict().get(name, default)


@register_quantizer("tilework")
class TileworkQuantizer(HfQuantizer):
    def __init__(self, quantization_config: TileworkConfig, **keywords: Any) -> None:
        # All that transformers loads is floats. Told otherwise, 5.17 would not cast those that it renames.
        super().__init__(quantization_config, pre_quantized=False)
        self.layers, self.scheme = quantization_config.layers, quantization_config.scheme
        self.blanks: dict[str, dict[str, torch.nn.Parameter]] = {}
        self.room = 0  # bytes that a GPU needs beside the model, while it loads
        if self.layers is None:
            _stored.check_recipe(quantization_config.recipe)

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The hook that sees the configuration before the files are chosen."""
        if self.layers is None:
            config.transformers_weights = _stored.entry_file(self.quantization_config.recipe)
        return config

    update_tp_plan = update_attn_implementation  # its name in transformers 5.17

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """A layer's experts are held twice while they are joined, or once more in floats to be rounded."""
        return {
            place: most - self.room if isinstance(place, int) else most for place, most in max_memory.items()
        }

    def validate_environment(self, device_map: Any = None, **keywords: Any) -> None:
        if not isinstance(device_map, dict):
            return
        has_accelerator = any(str(each) not in ("cpu", "disk") for each in device_map.values())
        for name in self.blanks:
            place = str(get_device(device_map, f"{name}.{_STAND_IN}"))
            if place == "disk" or (place == "cpu" and has_accelerator):
                raise ValueError(
                    f"device_map offloads {name} to the {place}, which quantised experts do not support"
                )

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None, device_map: Any, **keywords: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ValueError("transformers cannot shard quantised experts; use tilework.ExpertParallel")
        if self.layers is None:
            tensors = read_tensors([Path(each) for each in checkpoint_files or ()])
            self.layers = dict(
                _stored.take_layers(tensors, experts_names(model), self.quantization_config.recipe)
            )
            model._keys_to_ignore_on_load_unexpected = {
                *(model._keys_to_ignore_on_load_unexpected or ()),
                _stored.KEYS,
            }
        for name, layer in self.layers.items():
            module = model.get_submodule(name)
            size = layer.packed_bytes() or _bytes_from_floats(module, self.scheme)
            self.room = max(self.room, 2 * (layer.packed_bytes() or _bytes_from_floats(module, None)))
            self.blanks[name] = dict(module.named_parameters(recurse=False))
            for role in self.blanks[name]:
                delattr(module, role)
                setattr(
                    module, role, torch.empty(0, device="cpu")
                )  # a family's initialiser may still touch it
            module.register_buffer(
                _STAND_IN, torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False
            )
            module._is_hf_initialized = True
        self.validate_environment(device_map)

    @torch.no_grad()
    def _process_model_after_weight_loading(self, model: PreTrainedModel, **keywords: Any) -> None:
        layers, devices = self.layers or {}, {}
        for name in layers:  # all stand-ins first, to leave room for the work
            module = model.get_submodule(name)
            devices[name] = getattr(module, _STAND_IN).device
            delattr(module, _STAND_IN)
            for role, blank in self.blanks[name].items():
                setattr(module, role, blank)
        for name in experts_names(model):
            _settle(model, name, layers.get(name), devices.get(name), self.scheme)
        self.layers, self.blanks = {}, {}
        vars(model.config).pop("transformers_weights", None)
        if not (holders := adopt(model)):
            self.remove_quantization_config(model)
            return
        model.is_quantized = False  # or transformers would refuse `half()`, and any Trainer
        for each in reversed(holders):  # the outermost last, since two may share a configuration
            self.quantization_config = TileworkConfig(**_stored.recipe_of(each))
            vars(each.config).update(MARK, quantization_config=self.quantization_config)
            each.hf_quantizer = self

    def is_serializable(self) -> bool:
        """Not by transformers' own method, which would name the files as if they held floats."""
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _settle(
    model: PreTrainedModel, name: str, layer: Arriving | None, device: Any, scheme: str | None
) -> None:
    """Any floats are freed on return."""
    module = model.get_submodule(name)
    experts = layer.arrive(module, device) if layer else None
    if experts is None and scheme:
        with within(name):
            experts = ModelExperts(quantized(read_experts(module), scheme, stats=None, alpha=0.0))
    if experts is not None:
        model.set_submodule(name, experts.train(model.training))
        if hook := getattr(module, "_hf_hook", None):  # accelerate's, which moves inputs between devices
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(experts, hook)


def _bytes_from_floats(module: ExpertsModule, scheme: str | None) -> int:
    """Rounding weights on the meta device gives their parts' sizes."""
    tensors: list[Any] = []
    for name, each in module.named_parameters(recurse=False):
        if scheme and name in PROJECTIONS:
            tensors += rounded(
                name, each.mT if module.is_transposed else each, SCHEMES[scheme], None, False
            ).tensors
        else:
            tensors.append(each)
    return sum(each.nbytes for each in tensors if each is not None)
