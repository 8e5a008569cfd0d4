"""Time whole transformers models with random weights, eagerly, on Tilework and on stock experts."""

import statistics
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import tilework.hf  # noqa: F401  (registers experts_implementation="tilework")

SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "vocab_size")
MODELS = {
    "Granite-3.1-1B-A400M": AutoConfig.for_model(
        "granitemoe",
        **dict(zip(SIZES, (1024, 24, 16, 8, 49155), strict=True)),
        **{"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8},
    ),
    "Qwen3-30B-A3B, 12 layers": AutoConfig.for_model(
        "qwen3_moe",
        **dict(zip(SIZES, (2048, 12, 32, 4, 151936), strict=True)),
        **{"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128},
        norm_topk_prob=True,
    ),
}


def milliseconds(model, contenders, tokens, turns, prompt=None):
    """The median call of each, taking turns. With a prompt, each call adds its tokens to a cache."""
    # The first pass over a new length also builds attention's plan, for 50 ms, so it is not timed.
    order = [contenders[0], *contenders]
    caches = [None if prompt is None else DynamicCache(config=model.config) for _ in order]
    times = [[] for _ in order]
    for step in ([] if prompt is None else [prompt]) + [tokens] * (turns + 1):
        for name, cache, own in zip(order, caches, times, strict=True):
            model.set_experts_implementation(name)
            torch.cuda.synchronize()
            start = time.perf_counter()
            model(step, past_key_values=cache, logits_to_keep=1).logits.argmax().item()
            own.append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each[-turns:]) for name, each in zip(contenders, times[1:], strict=True)}


def show(task, times):
    ours = times.pop("tilework")
    print(
        f"  {task}: tilework {ours:.1f} ms",
        *(f"{n} {t:.1f} ({t / ours:.2f}x)" for n, t in times.items()),
        sep=", ",
    )


if __name__ == "__main__":
    ALL_EXPERTS_FUNCTIONS.register(
        "no experts", lambda module, hidden_states, *routes, **named: hidden_states
    )
    for title, config in MODELS.items():
        with torch.device("cuda"), torch.no_grad():
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
            tokens = torch.randint(config.vocab_size, (1, 8192))
        with torch.no_grad():
            print(title)
            show("prefill of 8192 tokens", milliseconds(model, ["tilework", "grouped_mm"], tokens, 5))
            stock = ["grouped_mm", "batched_mm", "no experts"]
            show("decoding", milliseconds(model, ["tilework", *stock], tokens[:, :1], 31, tokens[:, :64]))
