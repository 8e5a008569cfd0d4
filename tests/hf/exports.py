"""Quantised checkpoints of tiny models, as other tools write them."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

import oracles

_PRESETS = {"int8": "W8A8", "fp8": "FP8_DYNAMIC", "fp8-block": "FP8_BLOCK"}


def export_with_compressed_tensors(folder, scheme, ignore=()):
    """Rewrite a saved model. The library quantises only Linear modules, so each matrix is put into one, as
    llm-compressor does. Granite's stacks go in one expert at a time and are stacked again."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    tensors, holder = load_file(folder / "model.safetensors"), torch.nn.Module()
    for key in [key for key in tensors if _is_projection(key, tensors[key])]:
        weight, name = tensors.pop(key), key.removesuffix(".weight")
        for place, matrix in enumerate(weight) if weight.ndim == 3 else [(None, weight)]:
            linear = torch.nn.Linear(*matrix.shape[::-1], bias=False, dtype=matrix.dtype)
            linear.weight.data = matrix.clone()
            _attach(holder, name if place is None else f"{name}.{place}", linear)

    config = QuantizationConfig(config_groups={_PRESETS[scheme]: ["Linear"]}, ignore=["lm_head", *ignore])
    apply_quantization_config(holder, config)
    for linear in holder.modules():
        if hasattr(linear, "weight_scale"):
            peaks = _peaks(linear.weight.data, scheme == "fp8-block")
            linear.weight_scale.data = calculate_qparams(-peaks, peaks, linear.quantization_scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(holder)
    compressor.compress_model(holder)
    compressor.update_config(folder)

    stacks = {}
    for key, tensor in holder.state_dict().items():
        stacks.setdefault(re.sub(r"(?<=put_linear)\.\d+", "", key), []).append(tensor)
    tensors |= {key: torch.stack(parts) if "put_linear" in key else parts[0] for key, parts in stacks.items()}
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors")


def export_as_deepseek(folder):
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if _is_projection(key, tensors[key])]:
        scale = _peaks(tensors[key], by_block=True).float() / 448
        codes = tensors[key] / oracles.dequantized(torch.ones_like(tensors[key]), scale)
        tensors |= {key: codes.clamp(-448, 448).to(torch.float8_e4m3fn), f"{key}_scale_inv": scale}
    save_file(tensors, folder / "model.safetensors")
    recipe = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    edit_config(folder, lambda config: config.update(quantization_config=recipe))


def write_dequantized(folder, target):
    """The same model with every scale multiplied in, which stock transformers can load."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if "weight_scale" in key]:
        name = key.partition("_scale")[0]
        tensors[name] = oracles.dequantized(tensors[name], tensors.pop(key)).float()
    target.mkdir()
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_bytes((folder / "config.json").read_bytes())
    edit_config(target, lambda config: config.pop("quantization_config"))


def shard(folder):
    """Deal the tensors to three files, so that a weight and its scale are parted."""
    tensors = load_file(folder / "model.safetensors")
    files = {
        key: f"model-0000{place % 3 + 1}-of-00003.safetensors" for place, key in enumerate(sorted(tensors))
    }
    for file in set(files.values()):
        save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(path, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def _is_projection(key, tensor):
    return (
        tensor.ndim >= 2
        and key.endswith(".weight")
        and not re.search(r"embed|lm_head|router|\.gate\.|conv", key)
    )


def _peaks(weight, by_block):
    if not by_block:
        return weight.abs().amax(-1, keepdim=True)
    return torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True).squeeze(0)


def _attach(root, name, module):
    *parents, last = name.split(".")
    for part in parents:
        if not hasattr(root, part):
            root.add_module(part, torch.nn.Module())
        root = getattr(root, part)
    root.add_module(last, module)
