"""Every experts class that the installed transformers gives the hook, built tiny."""

import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

import tilework.hf  # noqa: F401  (registers experts_implementation="tilework")

EXPERTS, HIDDEN, WIDTH = 4, 32, 24

_SIZES = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
}
_LIMITS = {"swiglu_limits": [5.0]}  # by layer, and off by default
_SETTINGS = {
    "bailing_hybrid": _LIMITS,
    "step3p7": _LIMITS,
    "ernie4_5_vl_moe": {"moe_intermediate_size": [WIDTH, WIDTH]},  # for text and for images
    "dots3_note": {"per_layer_config": None},  # or the number of experts varies by layer
}
_ARGUMENTS = {"layer_idx": 0, "intermediate_size": WIDTH}  # what some classes take besides a config
_DECORATED = re.compile(r"^@use_experts_implementation\b.*?^class (\w+)", re.MULTILINE | re.DOTALL)


def _discover():
    """Read from the source, because importing every model takes minutes."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        if "use_experts_implementation" in source:
            names = _DECORATED.findall(source)
            assert names, f"{path.name} uses the hook in a way that is not recognised"
            found |= {f"{path.parent.name}.{name}": path.stem for name in names}
    return found


CLASSES = _discover()  # "family.Class" to the name of its file


def tiny_experts(name):
    """Random experts that keep the family's default activation and limits."""
    family, class_name = name.split(".")
    modeling = importlib.import_module(f"transformers.models.{family}.{CLASSES[name]}")
    experts_class = getattr(modeling, class_name)
    config = _default_config(family)
    for key, value in (_SIZES | _SETTINGS.get(family, {})).items():
        setattr(config, key, value)
    accepted = inspect.signature(experts_class.__init__).parameters
    module = experts_class(config, **{key: value for key, value in _ARGUMENTS.items() if key in accepted})
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=HIDDEN**-0.5 if parameter.ndim == 3 else 1)
    return module


def _default_config(family):
    """The family's config that describes experts: in a multimodal family, that of the text model."""
    source = importlib.import_module(f"transformers.models.{family}.configuration_{family}")
    for config_class in vars(source).values():
        if (
            inspect.isclass(config_class)
            and config_class.__module__ == source.__name__
            and any("experts" in field for field in getattr(config_class, "__dataclass_fields__", ()))
        ):
            return config_class()
    raise LookupError(f"No config of {family} mentions experts.")
