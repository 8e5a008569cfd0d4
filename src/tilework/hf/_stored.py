"""Tilework's own format. docs/checkpoints.md describes it."""

import copy
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from tilework.formats.weight import Weight
from tilework.hf._errors import as_one_sentence, within
from tilework.hf._experts import ModelExperts, experts_names
from tilework.hf._export_files import is_export
from tilework.hf._files import MARK, check_path, read_tensors
from tilework.hf._hook import ExpertsModule, read_experts
from tilework.hf._layouts import Recipe
from tilework.hf._layouts.parts import mapping_in
from tilework.hf._staging import clear_leftovers, move_into_place, staging
from tilework.runtime.buffer import dtype_name
from tilework.runtime.checks import FLOATS, check_type
from tilework.runtime.dtypes import dtype_named
from tilework.runtime.files import flush

FORMAT_VERSION = 2  # the newest

# Stock transformers skips a quant_method that it does not know, and would fill the experts with random
# numbers. Under this name it finds no weights at all.
VARIANT = "tilework"
KEYS = rf"^{VARIANT}\.(\d+)\."
# transformers gives a variant's index the first name, but a quantiser can point it only at the second.
_INDEXES = f"model.safetensors.index.{VARIANT}.json", f"model.{VARIANT}.safetensors.index.json"
_SHARD = "2GB"  # safetensors may copy a whole shard as it writes


def save(
    model: PreTrainedModel,
    folder: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Store a model whose experts are quantised. The folder appears whole or not at all."""
    check_type("model", model, PreTrainedModel)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer is of type {type(tokenizer).__name__}; pass one from AutoTokenizer.")
    check_path("folder", folder)
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers would write only the adapter
        raise ValueError("model has an adapter; store that with the model's save_pretrained.")
    with appearing_whole(folder, overwrite) as new:
        if tokenizer is None and Path(folder, "tokenizer_config.json").exists():
            raise ValueError(f"{folder} holds a tokenizer, which overwriting would lose; pass tokenizer too.")
        write(model, tokenizer, new)


def save_into(
    model: PreTrainedModel,
    folder: str | os.PathLike[str],
    state_dict: dict[str, torch.Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    **keywords: Any,
) -> None:
    """`save_pretrained`, which leaves a folder's other files alone."""
    check_path("save_directory", folder)
    if push_to_hub or variant or keywords.get("distributed_checkpoint"):
        raise ValueError(
            "Quantised experts are saved without variant, distributed_checkpoint or push_to_hub; "
            "to upload them, call the model's push_to_hub."
        )
    target = Path(folder).resolve()
    # Without `import tilework.hf`, transformers would open those in place of these experts.
    for each in (
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ):
        if (target / each).exists():
            raise ValueError(f"{folder} holds another model's {each}; choose another folder.")
    with _naming_failures(folder):
        clear_leftovers(target / VARIANT)
        with staging(target / VARIANT) as new:
            write(model, None, new, state_dict, max_shard_size, **keywords)
            for path in new.iterdir():
                flush(path)
            # Between these two steps the folder has no config.json, so it cannot open with a mix of shards.
            for path in (target / "config.json", *target.glob(f"model.{VARIANT}*"), target / _INDEXES[0]):
                path.unlink(missing_ok=True)
            for path in sorted(new.iterdir(), key=lambda each: each.name == "config.json"):
                path.replace(target / path.name)
            flush(target)


def write(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
    state_dict: dict[str, torch.Tensor] | None = None,
    max_shard_size: int | str | None = None,
    **keywords: Any,
) -> None:
    tensors = dict(model.state_dict() if state_dict is None else state_dict)
    if not (recipe := recipe_of(model))["layers"]:
        raise ValueError(
            "model has no quantised experts; store it with its save_pretrained, or use tilework.hf.quantize."
        )
    names = experts_names(model)
    for place, layer in recipe["layers"].items():
        for role in layer["tensors"]:
            if (key := f"{names[int(place)]}.{role}") not in tensors:
                raise ValueError(f"state_dict lacks {key}, so the folder would not open.")
            tensors[_key(place, role)] = tensors.pop(key)
    with as_one_sentence("Cannot write the model"):
        # Some releases refuse to save settings that they loaded, such as a temperature without sampling.
        bare = copy.copy(model)
        bare.generation_config, bare.hf_quantizer = GenerationConfig(), None
        keywords |= {"state_dict": tensors, "variant": VARIANT, "max_shard_size": max_shard_size or _SHARD}
        PreTrainedModel.save_pretrained(bare, folder, **keywords)
        if model.can_generate():
            settings = model.generation_config
            settings.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        files = sorted(folder.glob("*.safetensors"))
        index = {key: path.name for path in files for key in read_tensors([path])}
        (folder / _INDEXES[1]).write_text(json.dumps({"metadata": {}, "weight_map": index}, indent=2) + "\n")
        config = json.loads((folder / "config.json").read_bytes()) | MARK | {"quantization_config": recipe}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        for path in files:  # safetensors creates them readable only by their owner
            shutil.copymode(folder / "config.json", path)


def recipe_of(model: PreTrainedModel) -> Recipe:
    layers: dict[str, dict[str, Any]] = {}
    for place, name in enumerate(experts_names(model)):
        if isinstance(experts := model.get_submodule(name), ModelExperts):
            layers[str(place)] = {"interleaved": experts.interleaved, "tensors": list(experts.state_dict())}
            children = experts.named_children()
            if weights := {role: _settings(each) for role, each in children if isinstance(each, Weight)}:
                layers[str(place)]["weights"] = weights
    # The oldest format that fits, so that more releases can read it.
    version = 2 if any("weights" in each for each in layers.values()) else 1
    return {"quant_method": "tilework", "format_version": version, "indexed": True, "layers": layers}


def check_recipe(recipe: Recipe) -> None:
    if type(version := recipe.get("format_version")) is not int:
        raise ValueError("the quantization_config in its config.json has no format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"its format_version is {version}, and this Tilework reads up to {FORMAT_VERSION}; upgrade it"
        )
    for place, layer in mapping_in(recipe, "layers").items():
        match layer:
            case {"tensors": [*roles], "interleaved": bool()} if all(isinstance(each, str) for each in roles):
                for role in (weights := mapping_in(layer, "weights")):
                    mapping_in(weights, role)
            case _:
                raise ValueError(
                    f"layer {place} in its config.json must list its tensors, and say if it is interleaved"
                )


def entry_file(recipe: Recipe) -> str:
    return _INDEXES[1] if recipe.get("indexed") else f"model.{VARIANT}.safetensors"


class SavedExperts(NamedTuple):
    name: str
    place: int
    tensors: dict[str, torch.Tensor]
    layer: Recipe

    def packed_bytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())

    def arrive(self, module: ExpertsModule, device: torch.device) -> ModelExperts:
        blank = read_experts(module)
        stored: dict[str, Any] = {role: tensor.to(device) for role, tensor in self.tensors.items()}
        for role, settings in mapping_in(self.layer, "weights").items():
            stored[role] = _weight(stored, role, settings, _key(self.place, role))
        for role, original in blank.trained.items():
            ours, theirs = (
                None if each is None else list(each.shape) for each in (stored.get(role), original)
            )
            if ours != theirs:
                raise ValueError(f"{role} of {self.name} is {ours}, but the configuration asks for {theirs}")
            if role in ("gate_up", "down") and getattr(stored[role], "dtype", None) in FLOATS:
                stored[role] = stored[role].to(original.dtype)
        for role in ("gate_up_scale", "down_scale", "gate_up_smooth", "down_smooth"):
            if role in stored and not stored[role].isfinite().all():
                raise ValueError(f"{role} of {self.name} does not hold finite numbers")
        with within(self.name):
            return ModelExperts(blank, **stored, interleaved=self.layer["interleaved"])


def take_layers(
    tensors: dict[str, torch.Tensor], names: list[str], recipe: Recipe
) -> dict[str, SavedExperts]:
    """Remove the quantised layers' tensors. `names` are those of the model's experts modules."""
    found = {}
    for place, name in enumerate(names):
        if layer := mapping_in(recipe, "layers").get(str(place)):
            if absent := [role for role in layer["tensors"] if _key(place, role) not in tensors]:
                raise ValueError(f"the checkpoint lacks {_key(place, absent[0])}")
            found[name] = SavedExperts(
                name, place, {role: tensors.pop(_key(place, role)) for role in layer["tensors"]}, layer
            )
    if unclaimed := [key for key in tensors if key.startswith(f"{VARIANT}.")]:
        raise ValueError(f"{min(unclaimed)} has no place in the model that the configuration describes")
    return found


def _settings(weight: Weight) -> dict[str, Any]:
    inputs = weight.inputs and dtype_name(weight.inputs)
    return {"format": weight.format, "group_size": weight.group_size, "inputs": inputs}


def _weight(tensors: dict[str, Any], role: str, settings: dict[str, Any], key: str) -> Weight:
    names = [name for name in tensors if name.startswith(f"{role}.")]
    parts = {name.partition(".")[2]: tensors.pop(name) for name in names} | settings
    if inputs := parts.get("inputs"):
        parts["inputs"] = dtype_named(inputs) or inputs
    with within(key):
        return Weight(**parts)


def _key(place: int | str, role: str) -> str:
    """By place, since transformers renames modules from one release to the next."""
    return f"{VARIANT}.{place}.{role}"


@contextmanager
def appearing_whole(folder: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder beside `folder`, and rename it if the block ends well."""
    target = Path(folder).resolve()
    refuse_replacing(folder, Path.cwd(), "the current folder")
    with _naming_failures(folder):
        clear_leftovers(target)
        _check_replaceable(folder, overwrite)
        with staging(target) as new:
            yield new
            for path in (*new.rglob("*"), new):
                flush(path)
            _check_replaceable(folder, overwrite)  # again, since writing may have taken minutes
            move_into_place(new, target)


@contextmanager
def _naming_failures(folder: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except FileExistsError as error:
        raise ValueError(f"Cannot write {folder}: {error.filename} is not a folder.") from error
    except OSError as error:
        raise ValueError(f"Cannot write {folder}: {error.strerror or error}.") from error


def refuse_replacing(folder: str | os.PathLike[str], needed: str | os.PathLike[str], role: str) -> None:
    if Path(needed).exists() and Path(needed).resolve().is_relative_to(Path(folder).resolve()):
        raise ValueError(f"Writing {folder} would replace {role}; choose another folder.")


def _check_replaceable(folder: str | os.PathLike[str], overwrite: bool) -> None:
    path = Path(folder)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not any(path.glob(f"model.{VARIANT}*.safetensors")) and not is_export(path):
        raise ValueError(f"{folder} exists and is not a model that Tilework saved; choose another folder.")
    if not overwrite:
        raise ValueError(f"{folder} exists; choose another folder, or pass overwrite=True.")
