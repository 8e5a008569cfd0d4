"""Make PEFT hand its LoRA factors to experts that run on Tilework, where it would build `W + BA`.

PEFT nests a `ParamWrapper` round the experts for each targeted weight. Each adds its factors to the call as a
keyword, so nothing is stored, and the hooks of the modules between still run. The class is patched, not
replaced, since a model may switch to Tilework after it was wrapped. For other modules it acts as before.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from packaging.version import Version

from tilework.hf import _merging
from tilework.hf._experts import ModelExperts
from tilework.moe.low_rank import Adapter

Wrapper = Any  # PEFT's ParamWrapper

_OLDEST = Version("0.19.1")  # before it, the factors had other layouts
_ROLES = {"gate_up_proj": "gate_up", "up_proj": "gate_up", "down_proj": "down"}


def install() -> None:
    try:
        import peft
        from peft.tuners.lora import LoraModel, ParamWrapper
    except Exception:  # absent or broken, which must not stop those who do not use it
        return
    if Version(peft.__version__) >= _OLDEST:
        _patch(LoraModel, "inject_adapter", _inject_adapter)
        _patch(ParamWrapper, "forward", _forward)
        for name, method in (("get_param", _get_param), ("merge", _merge), ("unmerge", _unmerge)):
            _patch(ParamWrapper, name, method, lambda each: isinstance(each.get_base_layer(), ModelExperts))


def _patch(owner: type, name: str, ours: Any, applies: Callable[[Any], bool] | None = None) -> None:
    """With `applies`, `ours` replaces the method where that holds. Without, it is also given the method."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **keywords: Any) -> Any:
        if applies is None:
            return ours(stock, self, *args, **keywords)
        return (ours if applies(self) else stock)(self, *args, **keywords)

    setattr(owner, name, method)


def _forward(stock: Any, wrapper: Wrapper, x: torch.Tensor, *args: Any, **keywords: Any) -> torch.Tensor:
    role = _ROLES.get(wrapper.parameter_name)
    # In these cases PEFT adds nothing to the weights, or refuses.
    is_idle = wrapper.disable_adapters or wrapper.merged or keywords.get("adapter_names") is not None
    if role is None or is_idle or not _runs_on_tilework(wrapper.get_base_layer()):
        return stock(wrapper, x, *args, **keywords)
    keywords.pop("adapter_names", None)
    keywords[f"{role}_lora"] = _adapter(wrapper, wrapper.active_adapters)
    return wrapper.base_layer(x, *args, **keywords)


def _runs_on_tilework(module: Any) -> bool:
    if isinstance(module, ModelExperts):
        return True
    return hasattr(module, "is_concatenated") and module.config._experts_implementation == "tilework"


def _adapter(wrapper: Wrapper, names: Iterable[str]) -> Adapter | None:
    """A is [experts * rank, in], and B [out, rank * experts]. Several adapters are one of a higher rank."""
    found = [
        Adapter(
            wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1)),
            wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1),
            float(wrapper.scaling[name]),
        )
        for name in names
        if name in wrapper.lora_A
    ]
    if len(found) < 2:
        return found[0] if found else None
    a, b = [each.a for each in found], [each.b * each.scale for each in found]
    return Adapter(torch.cat(a, 1), torch.cat(b, 2), 1.0)


def _inject_adapter(
    stock: Any, tuner: Any, model: torch.nn.Module, adapter_name: str, *args: Any, **keywords: Any
) -> Any:
    """PEFT looks for its targets among the parameters, so quantised experts have stand-ins meanwhile."""
    _refuse_frozen_targets(model, tuner.peft_config[adapter_name])
    dtype = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
    try:
        for experts, name in _quantized_weights(model):
            setattr(experts, name, torch.nn.Parameter(_stand_in(experts, name, dtype), requires_grad=False))
        return stock(tuner, model, adapter_name, *args, **keywords)
    finally:
        for experts, name in _quantized_weights(model):  # again, since PEFT may have copied some
            if hasattr(experts, name):
                delattr(experts, name)


def _refuse_frozen_targets(model: torch.nn.Module, config: Any) -> None:
    """On float experts these would train, and here PEFT would pass over them in silence."""
    for name, experts in model.named_modules():
        if not isinstance(experts, ModelExperts):
            continue
        path = f".{name.replace('.base_layer', '')}."
        for target in config.modules_to_save or ():
            if f".{target}." in path:
                raise ValueError(
                    f"modules_to_save has {target!r}, which holds the quantised experts {path.strip('.')}; "
                    "name their weights in target_parameters, and any router by itself."
                )
        biases = zip(_weight_names(experts), (experts.gate_up_bias, experts.down_bias), strict=True)
        paths = [f"{path}{weight}_bias" for weight, bias in biases if bias is not None]
        for target in config.target_parameters or ():
            if any(each.endswith(f".{target}") for each in paths):
                raise ValueError(
                    f"target_parameters has {target!r}, but the biases of quantised experts take no "
                    "adapter; leave it out, or load the model in floats."
                )


def _weight_names(experts: ModelExperts) -> tuple[str, str]:
    """The original's, in its order, which decides how the wrappers nest, and so a file's keys."""
    return "gate_up_proj" if experts.gated else "up_proj", "down_proj"


def _quantized_weights(model: torch.nn.Module) -> list[tuple[ModelExperts, str]]:
    layers = [each for each in model.modules() if isinstance(each, ModelExperts)]
    return [(each, name) for each in layers for name in _weight_names(each)]


def _stand_in(experts: ModelExperts, name: str, dtype: torch.dtype) -> torch.Tensor:
    """One number, with the weight's shape and device."""
    weight = getattr(experts, _ROLES[name])
    return torch.zeros((), dtype=dtype, device=weight.device).expand(weight.shape)


def _get_param(wrapper: Wrapper) -> torch.Tensor:
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    return getattr(experts, name) if hasattr(experts, name) else _stand_in(experts, name, torch.float32)


def _merge(wrapper: Wrapper, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    """Always safely: nothing changes unless the sum is finite."""
    from peft.tuners.tuners_utils import check_adapters_to_merge

    names = [each for each in check_adapters_to_merge(wrapper, adapter_names) if each in wrapper.lora_A]
    if adapter := _adapter(wrapper, names):
        original = _merging.merge(wrapper.get_base_layer(), _ROLES[wrapper.parameter_name], adapter)
        if not wrapper.merged:  # subtracting would not undo the rounding
            wrapper.before_merging = original.map(torch.Tensor.cpu)
        wrapper.merged_adapters.extend(names)


def _unmerge(wrapper: Wrapper) -> None:
    if not wrapper.merged:
        return wrapper.unmerge.__wrapped__(wrapper)  # PEFT's warning
    _merging.put(wrapper.get_base_layer(), _ROLES[wrapper.parameter_name], wrapper.before_merging)
    wrapper.merged_adapters.clear()
    del wrapper.before_merging
