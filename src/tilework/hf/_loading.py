"""Load a model by name, refusing before its weights are fetched if its experts would not run as asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
from transformers.utils import logging

from tilework.hf._hook import read_experts


def load(
    name: str, experts: str, dtype: torch.dtype | None, device: torch.device
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model and its tokenizer, or raise a one-sentence ValueError. No dtype means the model's."""
    _check_architecture(name, experts)
    with as_one_sentence(f"Cannot load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    with as_one_sentence(f"Cannot load the weights of {name}"):
        return _load_weights(name, experts, dtype).to(device), tokenizer


def _load_weights(name: str, experts: str, dtype: torch.dtype | None) -> PreTrainedModel:
    model, found = AutoModelForCausalLM.from_pretrained(
        name,
        dtype=dtype or "auto",
        experts_implementation=experts,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # its own error names no tensor
    )
    # transformers fills such weights with random numbers, and the model would answer with nonsense.
    if found["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {min(found['missing_keys'])}")
    if found["mismatched_keys"]:
        key, stored, wanted = min(found["mismatched_keys"])
        raise ValueError(f"{key} is {list(stored)}, but the configuration asks for {list(wanted)}")
    return model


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
    with as_one_sentence(f"Cannot read the configuration of {name}"):
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except OSError:
            if Path(name, "config.json").is_file():
                raise
            config = None
    if config is None:
        raise ValueError(f"Cannot find {name}: it is neither a model's folder nor within reach on the Hub.")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is not a causal language model.")
    with as_one_sentence(f"Cannot build {name}"), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


@contextmanager
def as_one_sentence(what_failed: str) -> Iterator[None]:
    """transformers and the libraries under it raise many types, with paragraphs of advice, and log more."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".: ")
        raise ValueError(f"{what_failed}: {cause or type(error).__name__}.") from error
    finally:
        logging.set_verbosity(verbosity)
