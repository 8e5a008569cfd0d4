"""Load a model by name, refusing before its weights are fetched if its experts would not run as asked."""

import os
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

from tilework.hf._checkpoint import load_quantized, refuse_unannounced_codes
from tilework.hf._errors import as_one_sentence
from tilework.hf._experts import experts_names
from tilework.hf._hook import view_experts
from tilework.hf._recipes import Recipe, check_recipe
from tilework.runtime.checks import FLOATS, check_dtype


def load(
    name: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: torch.device | str = "cpu"
) -> PreTrainedModel:
    """A causal language model from a folder or the Hub, with its experts on Tilework.

    8-bit experts stay in 8 bits. `dtype` is that of everything else, and the checkpoint's by default.
    What cannot be loaded raises a ValueError that names the cause.
    """
    if dtype is not None:
        check_dtype("dtype", dtype, FLOATS)
    return Source(os.fspath(name)).model(dtype, torch.device(device))


class Source:
    """A model whose configuration has been read and checked. Every error is a one-sentence ValueError."""

    def __init__(self, name: str, experts: str = "tilework") -> None:
        implementations = sorted(["eager", *ALL_EXPERTS_FUNCTIONS])
        if experts not in implementations:
            raise ValueError(
                f"No experts implementation is named {experts}: try {', '.join(implementations)}."
            )
        self.name, self.experts = name, experts
        self.skeleton = _build_without_weights(name)
        self.recipe: Recipe | None = vars(self.skeleton.config).pop("quantization_config", None)
        self._check_architecture()
        if self.recipe:
            with as_one_sentence(f"Cannot run {name}"):
                if experts == "tilework":
                    check_recipe(self.recipe)
                elif self.recipe.get("quant_method") == "tilework":
                    raise ValueError(
                        f"its experts are in Tilework's 8-bit format, which {experts} cannot read"
                    )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with as_one_sentence(f"Cannot load the tokenizer of {self.name}"):
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    def model(self, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
        options = {
            "experts_implementation": self.experts,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,  # its own error names no tensor
        }
        with as_one_sentence(f"Cannot load the weights of {self.name}"):
            if self.recipe and self.experts == "tilework":
                model, found = load_quantized(self.name, self.skeleton, self.recipe, dtype, **options)
            else:
                if not self.recipe:
                    refuse_unannounced_codes(self.name)
                model, found = AutoModelForCausalLM.from_pretrained(
                    self.name, dtype=dtype or "auto", trust_remote_code=False, use_safetensors=True, **options
                )
            # transformers fills such weights with random numbers, and the model would answer with nonsense.
            if found["missing_keys"]:
                raise ValueError(f"the checkpoint lacks {min(found['missing_keys'])}")
            if found["mismatched_keys"]:
                key, stored, wanted = min(found["mismatched_keys"])
                raise ValueError(f"{key} is {list(stored)}, but the configuration asks for {list(wanted)}")
            # Some of its own quantisers skip the scales of stacked experts.
            if scales := [key for key in found["unexpected_keys"] if "weight_scale" in key]:
                raise ValueError(f"{min(scales)} would be dropped")
            return model.to(device)

    def _check_architecture(self) -> None:
        hooked = experts_names(self.skeleton)
        if not hooked:
            if any("Expert" in type(module).__name__ for module in self.skeleton.modules()):
                raise ValueError(
                    f"{self.name} has experts, but its architecture lacks transformers' experts hook."
                )
            raise ValueError(f"{self.name} is not a Mixture-of-Experts model.")
        if self.experts == "tilework":
            for name in hooked:
                view_experts(self.skeleton.get_submodule(name))


def _build_without_weights(name: str) -> PreTrainedModel:
    with as_one_sentence(f"Cannot read the configuration of {name}"):
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except OSError:
            if Path(name, "config.json").is_file() or Path(name).is_file():
                raise
            config = None
    if config is None:
        raise ValueError(f"Cannot find {name}: it is neither a model's folder nor within reach on the Hub.")
    if not str(getattr(config, "transformers_weights", None) or ".safetensors").endswith(
        (".safetensors", ".json")
    ):
        raise ValueError(
            f"{name} keeps its weights in {config.transformers_weights}, and only safetensors are read."
        )
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is not a causal language model.")
    with as_one_sentence(f"Cannot build {name}"), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    # A model that also takes images keeps only its text part's configuration, and the recipe is outside it.
    if recipe := getattr(config, "quantization_config", None):
        skeleton.config.quantization_config = recipe
    return skeleton
