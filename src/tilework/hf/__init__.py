"""Load, run, quantise and save transformers models, and register `experts_implementation="tilework"`."""

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS as _FP8_REGISTRY
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as _REGISTRY
except ImportError as error:
    raise ImportError(
        "Running a model needs transformers 5.17 or later: pip install 'tilework[hf]'."
    ) from error

from tilework.hf import _hook, _peft
from tilework.hf._generating import generate
from tilework.hf._loading import load
from tilework.hf._quantizing import quantize
from tilework.hf._stored import save

__all__ = ["generate", "load", "quantize", "save"]

_REGISTRY.register("tilework", _hook.experts_forward)
# FP8 experts look in a registry of their own, where a missing name is a bare KeyError.
_FP8_REGISTRY.register("tilework", _hook.refuse_fp8_experts)
_peft.install()
