"""Write a checkpoint of random weights, with a published model's shapes and layout, for timing an engine.

Usage: python tools/random_checkpoints.py bf16|fp8-block|int4|gptoss FOLDER [--layers 12]

The first three are Qwen3-30B-A3B and its FP8 and GPTQ releases. gptoss is gpt-oss-20b, in MXFP4.
Each matrix keeps its input's variance, so that routers spread the tokens over all experts.
"""

import argparse
import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
Matrix = Callable[[int, int, float], Tensors]  # from outputs, inputs and a gain, to tensors by suffix

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP = 128
# Attention's output is alike for all tokens, and at full strength would send them to the same experts.
ATTENTION_GAIN = 0.25
QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "dtype": "bfloat16",
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
NOT_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_local_experts": 32,  # transformers' other defaults are gpt-oss's own
    "dtype": "bfloat16",
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": NOT_MXFP4},
}
CONFIGS = {
    "bf16": QWEN3,
    "fp8-block": QWEN3 | {"quantization_config": FP8},
    "int4": QWEN3 | {"quantization_config": GPTQ, "dtype": "float16"},
    "gptoss": GPT_OSS,
}


def normal(*shape: int, std: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE) * std


def floats(outputs: int, inputs: int, gain: float = 1.0) -> Tensors:
    return {"weight": normal(outputs, inputs, std=gain * inputs**-0.5)}


def block_fp8(outputs: int, inputs: int, gain: float) -> Tensors:
    scales = (0.75 + torch.rand(outputs // GROUP, inputs // GROUP) / 2) * gain * inputs**-0.5 / 64
    return {"weight": normal(outputs, inputs, std=64).to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def gptq(outputs: int, inputs: int, gain: float) -> Tensors:
    codes = (normal(outputs, inputs, std=2.5).round().clamp(-8, 7) + 8).to(torch.uint8)
    groups = inputs // GROUP
    return {
        "qweight": (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32).T,
        "qzeros": torch.full((groups, outputs // 8), 0x77777777, dtype=torch.int32),  # 8, less one
        "scales": (0.75 + torch.rand(groups, outputs) / 2) * gain * inputs**-0.5 / 2.5,
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def attention(config: transformers.PreTrainedConfig, matrix: Matrix) -> Tensors:
    hidden, queries = config.hidden_size, config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    tensors = prefixed("self_attn.o_proj.", matrix(hidden, queries, ATTENTION_GAIN))
    for name, outputs in {"q": queries, "k": keys, "v": keys}.items():
        tensors |= prefixed(f"self_attn.{name}_proj.", matrix(outputs, hidden, 1.0))
    return tensors | {f"{name}_layernorm.weight": torch.ones(hidden) for name in ("input", "post_attention")}


def qwen3_layer(config: transformers.PreTrainedConfig, matrix: Matrix) -> Tensors:
    sizes = config.moe_intermediate_size, config.hidden_size
    tensors = attention(config, matrix) | prefixed("mlp.gate.", floats(config.num_experts, sizes[1]))
    for expert in range(config.num_experts):
        for name, shape in {"gate": sizes, "up": sizes, "down": sizes[::-1]}.items():
            tensors |= prefixed(f"mlp.experts.{expert}.{name}_proj.", matrix(*shape, 1.0))
    return tensors | {f"self_attn.{name}_norm.weight": torch.ones(config.head_dim) for name in "qk"}


def gpt_oss_layer(config: transformers.PreTrainedConfig) -> Tensors:
    def biased(outputs: int, inputs: int, gain: float) -> Tensors:
        return floats(outputs, inputs, gain) | {"bias": normal(outputs, std=0.02)}

    experts, hidden, intermediate = config.num_local_experts, config.hidden_size, config.intermediate_size
    tensors = attention(config, biased) | prefixed("mlp.router.", biased(experts, hidden, 1.0))
    for name, (rows, inputs) in {
        "gate_up": (2 * intermediate, hidden),
        "down": (hidden, intermediate),
    }.items():
        groups, exponent = (experts, rows, inputs // 32), 127 + round(math.log2(inputs**-0.5 / 3))
        parts = {  # uniform e2m1 codes have a deviation of 3
            "blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8, device=DEVICE),
            "scales": torch.randint(exponent - 1, exponent + 1, groups, dtype=torch.uint8, device=DEVICE),
            "bias": normal(experts, rows, std=0.02),
        }
        tensors |= prefixed(f"mlp.experts.{name}_proj_", parts)
    return tensors | {"self_attn.sinks": normal(config.num_attention_heads)}


def write(kind: str, folder: Path, layers: int = 12) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[kind], num_hidden_layers=layers)
    if kind == "fp8-block":  # vLLM would take the routers for fp8, and leave their scales unset
        routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
        config.quantization_config = FP8 | {"modules_to_not_convert": ["lm_head", *routers]}
    config.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{each}": each for each in range(config.vocab_size)}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    files: dict[str, str] = {}
    saves = []

    def save(tensors: Tensors, name: str) -> None:
        for key, tensor in tensors.items():
            is_narrowed = tensor.dtype == torch.float32 and not key.endswith("scale_inv")
            tensors[key] = tensor.to(config.dtype if is_narrowed else tensor.dtype).contiguous().cpu()
            files[key] = f"{name}.safetensors"
        saves.append(writers.submit(save_file, tensors, folder / f"{name}.safetensors", {"format": "pt"}))

    with ThreadPoolExecutor(4) as writers:
        ends = {"model.embed_tokens.weight": normal(config.vocab_size, config.hidden_size)}
        ends |= prefixed("lm_head.", floats(config.vocab_size, config.hidden_size))
        save(ends | {"model.norm.weight": torch.ones(config.hidden_size)}, "ends")
        del ends
        matrix = {"fp8-block": block_fp8, "int4": gptq}.get(kind, floats)
        for layer in range(layers):
            tensors = gpt_oss_layer(config) if kind == "gptoss" else qwen3_layer(config, matrix)
            save(prefixed(f"model.layers.{layer}.", tensors), f"layer-{layer}")
    for each in saves:
        each.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=12)
    write(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
