"""Load a model by name. One whose experts cannot run as asked is refused before its weights download."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.utils import is_accelerate_available

from tilework.formats import SCHEMES
from tilework.hf import _stored
from tilework.hf._checkpoint import check_found, load_quantized, report
from tilework.hf._configs import BUILDING, build_without_weights, has_stock_quantizer, read_config
from tilework.hf._errors import as_one_sentence
from tilework.hf._experts import experts_names
from tilework.hf._files import (
    HUB_KEYWORDS,
    VOCABULARIES,
    Files,
    check_path,
    check_text,
    read_tensors,
    survey_tensors,
)
from tilework.hf._foreign import Division, refuse_codes
from tilework.hf._hook import experts_forward, read_experts, view_experts
from tilework.hf._layouts import Layout, layout_of
from tilework.hf._places import Places
from tilework.hf._recipes import take_recipe
from tilework.runtime.checks import FLOATS, check_choice, check_dtype, check_type
from tilework.runtime.dtypes import dtype_named, short_name

_log = logging.getLogger("tilework")
_OPTIONAL = ("quantization_config", "state_dict", "trust_remote_code")  # None is the same as leaving them out


def load(
    name: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
    scheme: str | None = None,
    **keywords: Any,
) -> PreTrainedModel:
    """A language model from a folder or the Hub, with its experts on Tilework.

    Quantised experts stay so. `dtype` is that of everything else: a torch.dtype, a name such as "bf16" or
    "bfloat16", or by default "auto", the checkpoint's. A `scheme` of `Experts.quantize` converts float
    experts as they arrive, without calibration. Other keywords are `from_pretrained`'s, and a `device_map`
    overrides `device`. What cannot be loaded raises a ValueError that names the cause.
    """
    check_path("name", name)
    older = keywords.pop("torch_dtype", None)
    dtype, device = model_dtype(older if dtype is None else dtype), usable_device(device)
    experts = keywords.pop("experts_implementation", None) or "tilework"
    return Source(os.fspath(name), experts, scheme=scheme, keywords=keywords).model(dtype, device)


def model_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """None stands for the checkpoint's."""
    if dtype is None or (isinstance(dtype, str) and dtype.lower() == "auto"):
        return None
    if not isinstance(dtype, str):
        check_type("dtype", dtype, torch.dtype)
        check_dtype("dtype", dtype, FLOATS)
        return dtype
    if (named := dtype_named(dtype)) not in FLOATS:
        advice = (
            "; for 8-bit experts, give a scheme, or quantize the model first"
            if named and named.itemsize == 1
            else ""
        )
        raise ValueError(f"dtype is {dtype!r}; use 'auto', 'bf16', 'fp16' or 'fp32'{advice}.")
    return named


def usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=torch.device(device)).device
    except Exception as error:  # the exception's type depends on how PyTorch was built
        known = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        raise ValueError(f"Cannot use the device {device}: this machine has {', '.join(known)}.") from error


class Source:
    """A model whose configuration has been read and checked. Every error is a one-sentence ValueError.

    Of a multimodal model it is the part for text, if that has a class of its own, unless `whole`.
    """

    def __init__(
        self,
        name: str,
        experts: str = "tilework",
        *,
        scheme: str | None = None,
        whole: bool = False,
        keywords: dict[str, Any] | None = None,
    ) -> None:
        implementations = sorted(["eager", *ALL_EXPERTS_FUNCTIONS])
        if experts not in implementations:
            raise ValueError(
                f"No experts implementation is named {experts}: try {', '.join(implementations)}."
            )
        if scheme is not None:
            check_type("scheme", scheme, str)
            check_choice("scheme", scheme := short_name(scheme), tuple(SCHEMES))
            if experts != "tilework":
                raise ValueError(f"scheme is {scheme}, which {experts} experts cannot run; leave one out.")
        given = {
            name: value
            for name, value in (keywords or {}).items()
            if value is not None or name not in _OPTIONAL
        }
        keywords = {"trust_remote_code": False} | given
        self.name, self.experts, self.scheme, self.whole = name, experts, scheme, whole
        self.files = Files(name, {each: keywords.pop(each) for each in HUB_KEYWORDS if each in keywords})
        self.trusts = {"trust_remote_code": keywords.pop("trust_remote_code")}
        self.config, self.keywords = read_config(self.files, self.trusts, keywords)
        with as_one_sentence(f"Cannot read the configuration of {name}"):
            in_floats = copy.deepcopy(self.config)
            self.recipe = take_recipe(in_floats, self.files)
        attention = {each: self.keywords[each] for each in self.keywords.keys() & {"attn_implementation"}}
        self.auto, self.skeleton = build_without_weights(name, in_floats, whole, self.trusts | attention)
        self._check_architecture()
        self.is_ours = (self.recipe or {}).get("quant_method") == "tilework"
        self.layout: Layout | None = None
        with as_one_sentence(f"Cannot run {name}"):
            if self.is_ours and experts != "tilework":
                raise ValueError(f"its experts are in Tilework's own format, which {experts} cannot read")
            if self.recipe and self.is_ours:
                _stored.check_recipe(self.recipe)
            elif self.recipe and experts == "tilework":
                self.layout = layout_of(self.recipe)
            if self.keywords.pop("use_safetensors", None) is False or self.keywords.get("gguf_file"):
                raise ValueError("only safetensors are read")
            if self._quantizes and (clashes := {"quantization_config", "state_dict"} & self.keywords.keys()):
                raise ValueError(f"{min(clashes)} cannot be given with quantised experts")
            if self._quantizes and self.files.find("adapter_config.json"):
                _log.warning("In %s, the adapter that adapter_config.json describes is not applied.", name)

    @property
    def _quantizes(self) -> bool:
        return bool(self.is_ours or self.layout or self.scheme)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        self._refuse_a_lone_file()
        with as_one_sentence(f"Cannot load the tokenizer of {self.name}"):
            self.files.check_tokenizer()
            try:
                return transformers.AutoTokenizer.from_pretrained(self.name, **self.trusts, **self.files.hub)
            except Exception as error:
                if not any(self.files.find(file) for file in VOCABULARIES):
                    raise ValueError("it has no tokenizer.json") from error
                raise

    def weight_files(self) -> list[Path]:
        variant = _stored.VARIANT if self.is_ours else self.keywords.get("variant")
        return self.files.weights(variant, getattr(self.config, "transformers_weights", None))

    def model(self, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
        # Sizes are checked below, since transformers' error names no tensor.
        options: dict[str, Any] = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        options = self.keywords | options | {"experts_implementation": self.experts}
        if options.get("device_map") is None and device.type != "cpu" and is_accelerate_available():
            options["device_map"] = device
        self._refuse_a_lone_file()
        self._check_generation_settings()
        with BUILDING, as_one_sentence(f"Cannot load the weights of {self.name}"):
            if self._quantizes:
                keys = list(tensors := read_tensors(self.weight_files()))
            else:
                keys, tensors = survey_tensors(self.weight_files())
            if not self.recipe:
                refuse_codes(tensors, "config.json has no quantization_config")
            elif not (self._quantizes or has_stock_quantizer(self.config)):
                refuse_codes(tensors, f"transformers cannot read that for {self.experts} experts")
            division = Division()
            if self._quantizes:
                model, found, division = load_quantized(
                    self.skeleton,
                    tensors,
                    self.layout or self.recipe,
                    self.scheme,
                    dtype or self.config.dtype,
                    options,
                )
                model.name_or_path = model.config.name_or_path = self.name
                hub = dict.fromkeys(HUB_KEYWORDS) | {"subfolder": ""} | self.files.hub | self.trusts
                model.adjust_generation_fn(options.get("generation_config"), True, None, self.name, **hub)
            else:
                options |= {"config": self.config, "use_safetensors": True, **self.trusts, **self.files.hub}
                model, found = self.auto.from_pretrained(self.name, dtype=dtype or "auto", **options)
            check_found(found, self.keywords.get("ignore_mismatched_sizes", False))
            model._tilework_hook = experts_forward  # so that unpickling the model registers the hook
            model = model.to(device) if options.get("device_map") is None else model
        # transformers is silent about what it expects to leave out, but a copy of the model would lack it.
        unused = Places(self.skeleton).strangers(keys) if self.whole else found["unexpected_keys"]
        report(self.name, division, unused, self.scheme)
        return (model, found) if self.keywords.get("output_loading_info") else model

    def _refuse_a_lone_file(self) -> None:
        if Path(self.name).is_file():
            raise ValueError(f"{self.name} is a file; name the model's folder instead.")

    def _check_generation_settings(self) -> None:
        with as_one_sentence(f"Cannot load {self.name}"):
            if not (path := self.files.find("generation_config.json")):
                return
            check_text(path)
        with as_one_sentence(f"Cannot use the generation_config.json of {self.name}"):
            settings = GenerationConfig.from_pretrained(self.name, **self.files.hub)
            ends = settings.eos_token_id
            if any(isinstance(each, str) for each in (ends if isinstance(ends, list) else [ends])):
                raise ValueError(f"eos_token_id is {ends!r}, and must be a token's number or a list of them")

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
                (read_experts if self.scheme else view_experts)(self.skeleton.get_submodule(name))
