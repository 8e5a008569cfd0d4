"""The function that a transformers experts module calls in place of its own forward."""

import inspect
from collections.abc import Hashable
from functools import partial
from typing import Any, NoReturn

import torch
from transformers.activations import ACT2FN
from transformers.integrations import moe

from tilework.moe.api import run_experts
from tilework.moe.low_rank import Adapter
from tilework.moe.weights import ExpertWeights, projection
from tilework.pointwise import trace
from tilework.pointwise.hooks import only_watches
from tilework.runtime import private
from tilework.runtime.gradients import autocast_dtype, wants_gradients
from tilework.runtime.shortcut import Shortcuts

# An nn.Module that `use_experts_implementation` has given layout flags and a gate.
ExpertsModule = Any
Adapters = tuple[Adapter | None, Adapter | None]  # gate_up's and down's

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SUPPORTED_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm")

# Read from the decorator, so that a flag from a later transformers is refused instead of ignored.
_UNSUPPORTED_FLAG_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in ("experts_class", "experts_interface", *_SUPPORTED_FLAGS)
}
_ALL_FLAGS = (*_SUPPORTED_FLAGS, *_UNSUPPORTED_FLAG_DEFAULTS)

_STOCK_GATE = getattr(moe, "_default_apply_gate", None)
_SILUS = (torch.nn.SiLU, type(ACT2FN["silu"]))
_SHORTCUTS = Shortcuts()


def experts_forward(
    module: ExpertsModule,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    gate_up_lora: Adapter | None = None,
    down_lora: Adapter | None = None,
) -> torch.Tensor:
    """Sum each token's chosen experts. The argument names are those that models pass by keyword."""
    if gate_up_lora is not None or down_lora is not None:
        return _run(module, hidden_states, top_k_index, top_k_weights, (gate_up_lora, down_lora))
    if torch.compiler.is_compiling() or (settings := _settings_if_stock(module)) is None:
        return _run(module, hidden_states, top_k_index, top_k_weights)
    run = partial(_run, module, hidden_states, top_k_index, top_k_weights)
    weights = module.__dict__[private.PARAMETERS]
    tensors = (hidden_states, weights["gate_up_proj"], weights["down_proj"], top_k_index, top_k_weights)
    return _SHORTCUTS.call(run, settings, tensors)


def _settings_if_stock(module: ExpertsModule) -> Hashable | None:
    """A cache key of everything but the weights, for plain SwiGLU experts. None for any other kind."""
    state = module.__dict__
    activation = state[private.SUBMODULES].get("act_fn")
    is_stock = (
        type(activation) in _SILUS
        and type(module)._apply_gate is _STOCK_GATE
        and not ("_apply_gate" in state or "forward" in activation.__dict__ or state["has_bias"])
        and not state.get("has_post_expert_norm")  # a shortcut would replay the kernels without the norm
        and "gate_up_proj" in state[private.PARAMETERS]
        and "down_proj" in state[private.PARAMETERS]
    )
    if not is_stock or not all(map(only_watches, (hooks := private.forward_hooks(activation)).values())):
        return None
    return type(activation).forward, *map(state.get, _ALL_FLAGS), *hooks


def _run(
    module: ExpertsModule,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    adapters: Adapters | None = None,
) -> torch.Tensor:
    if not getattr(module, "has_post_expert_norm", False):
        return _weighted_sum(module, hidden_states, top_k_index, top_k_weights, adapters)
    if not hasattr(module, "_apply_post_expert_norm"):
        raise _refusal(module, "it sets has_post_expert_norm=True without an _apply_post_expert_norm")

    # The norm precedes the weighting, so each slot runs as a token of its own, with a weight of one.
    ids = top_k_index.flatten()
    slots = hidden_states.repeat_interleave(top_k_index.shape[-1], 0)
    rows = _weighted_sum(module, slots, ids[:, None], top_k_weights.new_ones(ids.shape[0], 1), adapters)
    local = ids.clamp(0, module.down_proj.shape[0] - 1)  # the norm may index by expert
    rows = module._apply_post_expert_norm(rows, local).masked_fill((ids != local)[:, None], 0)
    weighted = rows.unflatten(0, top_k_index.shape).float() * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _weighted_sum(
    module: ExpertsModule,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
    adapters: Adapters | None,
) -> torch.Tensor:
    experts = view_experts(module) if adapters is None else view_experts(module).adapted(*adapters)
    if wants_gradients(hidden_states, top_k_weights, *experts.trained.values()):
        experts = experts._replace(derivative=_trace_activation(module, experts.sizes[2], True))
    # Some models keep their activations in another dtype than the weights'.
    dtype = autocast_dtype(hidden_states) or experts.input_dtypes[0]
    if hidden_states.dtype == dtype:
        return run_experts(hidden_states, experts, top_k_weights, top_k_index)[0]
    total = run_experts(hidden_states.to(dtype), experts, top_k_weights, top_k_index)[0]
    return total.to(hidden_states.dtype)


def refuse_fp8_experts(module: ExpertsModule, *args: object, **kwargs: object) -> NoReturn:
    raise ValueError(
        f"Tilework cannot run {type(module).__name__}, which transformers made of an FP8 checkpoint; "
        "open it with tilework.hf.load."
    )


def read_experts(module: ExpertsModule) -> ExpertWeights:
    """`view_experts` for a caller that replaces the module, so it refuses a norm that would be lost."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(
            f"Tilework cannot take the experts out of {type(module).__name__} because it sets "
            'has_post_expert_norm=True; run it unquantised, with experts_implementation="tilework".'
        )
    return view_experts(module)


def view_experts(module: ExpertsModule) -> ExpertWeights:
    """View the module's weights as they are now. Nothing is kept, so nothing can go stale."""
    for flag, default in _UNSUPPORTED_FLAG_DEFAULTS.items():
        if getattr(module, flag, default) != default:
            raise _refusal(module, f"it sets {flag}={getattr(module, flag)}")

    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = _projection(module, first), _projection(module, "down_proj")
    return ExpertWeights(
        gate_up=projection("gate_up", gate_up, getattr(module, f"{first}_bias") if module.has_bias else None),
        down=projection("down", down, module.down_proj_bias if module.has_bias else None),
        activation=_trace_activation(module, width=down.shape[-1]),
        gated=module.has_gate,
        interleaved=module.has_gate and not module.is_concatenated,
    )


def _projection(module: ExpertsModule, name: str) -> torch.Tensor:
    """The named weight as [experts, outputs, inputs]."""
    weight = getattr(module, name, None)
    if not isinstance(weight, torch.Tensor):
        raise _refusal(module, f"it has no tensor named {name}")
    if weight.dtype not in _DTYPES:
        reason = f"its {name} is {weight.dtype}, not unquantised bfloat16, float16 or float32"
        raise _refusal(module, reason, "open a quantised checkpoint with tilework.hf.load")
    return weight.mT if module.is_transposed else weight


def _trace_activation(module: ExpertsModule, width: int, derivative: bool = False) -> str:
    owner = type(module).__name__
    if not module.has_gate:
        return trace(module.act_fn, (torch.float32,), f"{owner}.act_fn", width, derivative)

    # A model's gate takes both projections joined as its weights are, and takes them apart itself.
    def concatenated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return module._apply_gate(torch.cat([gate, up], -1))

    def interleaved(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return module._apply_gate(torch.stack([gate, up], -1).flatten(-2))

    activation = concatenated if module.is_concatenated else interleaved
    return trace(activation, (torch.float32, torch.float32), f"{owner}._apply_gate", width, derivative)


def _refusal(
    module: ExpertsModule, reason: str, advice: str = "choose a stock experts implementation, such as eager"
) -> ValueError:
    return ValueError(f"Tilework cannot run {type(module).__name__} because {reason}; {advice}.")
