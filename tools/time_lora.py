"""Time a LoRA step through PEFT on a layer of Qwen3-30B-A3B, and find the whole model's peak in int4.

Usage: python tools/time_lora.py. It needs PEFT and a GPU of 40 GiB. The weights are random.
"""

import copy

import torch
from peft import LoraConfig, get_peft_model
from time_models import MODELS
from time_steps import times_in_turns
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from tilework.hf._experts import ModelExperts
from tilework.hf._hook import read_experts
from tilework.moe.quantize import quantized

CONFIG, DEVICE, LAYERS = MODELS["Qwen3-30B-A3B, 12 layers"], "cuda", 48
TOKENS, MODEL_TOKENS = 8192, 2048


class Layer(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *routes):
        return self.experts(*routes)


def random_experts(implementation, scheme=None):
    config = copy.deepcopy(CONFIG)
    config._experts_implementation = implementation
    with torch.device(DEVICE):
        experts = Qwen3MoeExperts(config).bfloat16()
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=0.02)
    with torch.no_grad():
        return ModelExperts(quantized(read_experts(experts), scheme, None, 0.5)) if scheme else experts


def adapted(model, rank):
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return get_peft_model(model, LoraConfig(r=rank, target_modules=[], target_parameters=targets))


def steps():
    """By name, a function that runs both passes and returns the MiB held between them, with the output."""
    x, upstream = torch.randn(2, TOKENS, CONFIG.hidden_size, dtype=torch.bfloat16, device=DEVICE)
    weights, ids = torch.rand(TOKENS, CONFIG.num_experts, device=DEVICE).topk(CONFIG.num_experts_per_tok)
    x, weights = x.clone().requires_grad_(), weights.bfloat16().requires_grad_()

    def step_of(layer):
        leaves = [x, weights, *(each for each in layer.parameters() if each.requires_grad)]

        def step(allocated=int):  # asking for the memory takes the host long, so a timed step does not
            before = allocated()
            out = layer(x, ids, weights)
            held = allocated() - before
            torch.autograd.grad(out, leaves, upstream)
            return held / 2**20

        return step

    return {
        "Stock PEFT on grouped_mm": step_of(adapted(Layer(random_experts("grouped_mm")), 16)),
        "Tilework, all weights": step_of(Layer(random_experts("tilework"))),
        "Tilework, LoRA on bf16": step_of(adapted(Layer(random_experts("tilework")), 16)),
        "Tilework, LoRA on int4": step_of(adapted(Layer(random_experts("tilework", "int4")), 16)),
    }


def compare(contenders):
    held = {name: step(torch.cuda.memory_allocated) for name, step in contenders.items()}
    for name, times in times_in_turns(contenders).items():
        print(f"{name}: {times}, and holds {held[name]:.0f} MiB", flush=True)


def peak_gibibytes(rank):
    """Of two steps with checkpointing and AdamW, since the second starts with the optimiser's state."""
    config, experts = copy.deepcopy(CONFIG), random_experts("tilework", "int4")
    config.num_hidden_layers = LAYERS
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for layer in model.model.layers:
        del layer.mlp.experts
    model.to_empty(device=DEVICE)
    for tensor in (*model.parameters(), *model.buffers()):
        torch.nn.init.normal_(tensor, std=0.02)
    for layer in model.model.layers:
        layer.mlp.experts = copy.deepcopy(experts)
    del experts
    model.gradient_checkpointing_enable()
    model = adapted(model, rank).train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    tokens = torch.randint(config.vocab_size, (1, MODEL_TOKENS), device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() / 2**30


if __name__ == "__main__":
    compare(steps())
    for rank in (16, 2):
        print(f"A QLoRA step of the whole model at rank {rank} peaks at {peak_gibibytes(rank):.1f} GiB.")
