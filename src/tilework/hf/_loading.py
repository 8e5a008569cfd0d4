"""Load a model by name, refusing before its weights are fetched if its experts would not run as asked."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tilework.hf._hook import read_experts


def load(
    name: str, experts: str, dtype: torch.dtype | None, device: torch.device
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model and its tokenizer, or raise a one-sentence ValueError. No dtype means the model's."""
    _check_architecture(name, experts)
    with _as_one_sentence(f"Cannot load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    with _as_one_sentence(f"Cannot load the weights of {name}"):
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or "auto", experts_implementation=experts, trust_remote_code=False
        ).to(device)
    return model, tokenizer


def _check_architecture(name: str, experts: str) -> None:
    implementations = sorted(["eager", *ALL_EXPERTS_FUNCTIONS])
    if experts not in implementations:
        raise ValueError(f"No experts implementation is named {experts}: try {', '.join(implementations)}.")

    skeleton = _build_without_weights(name)
    hooked = [module for module in skeleton.modules() if hasattr(module, "is_concatenated")]
    if not hooked:
        if any("Expert" in type(module).__name__ for module in skeleton.modules()):
            raise ValueError(f"{name} has experts, but its architecture lacks transformers' experts hook.")
        raise ValueError(f"{name} is not a Mixture-of-Experts model.")

    if experts == "tilework":
        # Quantisers replace the experts modules while loading, some with ones that bypass the hook.
        if getattr(skeleton.config, "quantization_config", None):
            raise ValueError(f"{name} is a quantised checkpoint, and Tilework runs only unquantised ones.")
        for module in hooked:
            read_experts(module)


def _build_without_weights(name: str) -> PreTrainedModel:
    with _as_one_sentence(f"Cannot read the configuration of {name}"):
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except OSError:
            config = None
    if config is None:
        raise ValueError(f"Cannot find {name}: it is neither a model's folder nor within reach on the Hub.")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is not a causal language model.")
    with _as_one_sentence(f"Cannot build {name}"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


@contextmanager
def _as_one_sentence(what_failed: str) -> Iterator[None]:
    """transformers and the libraries under it raise many types, with paragraphs of advice."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".: ")
        raise ValueError(f"{what_failed}: {cause or type(error).__name__}.") from error
