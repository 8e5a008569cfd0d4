"""Fine-tune a small MoE model through transformers, with its experts on Tilework.

python examples/fine_tune.py
python examples/fine_tune.py --model ibm-granite/granite-3.1-1b-a400m-instruct --device cuda --rate 2e-5
"""

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tilework.hf

TEXT = "The lighthouse keeper wound the clock at nine, trimmed the lamp at ten, and wrote the log at eleven."


def main(model: str | None = None, device: str = "cpu", steps: int = 30, rate: float = 3e-3) -> None:
    """Teach MODEL one sentence. Without one, a tiny Qwen3-MoE learns its bytes from scratch."""
    torch.manual_seed(0)
    if model is None:
        sizes = {"vocab_size": 256, "hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = AutoConfig.for_model("qwen3_moe", **sizes, **heads, num_experts=8, num_experts_per_tok=2)
        network = AutoModelForCausalLM.from_config(config, experts_implementation="tilework").to(device)
        tokens = torch.tensor([list(TEXT.encode())], device=device)
    else:
        network = tilework.hf.load(model, dtype=torch.float32, device=device)
        tokens = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids.to(device)

    network.train().gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(network.parameters(), lr=rate)
    for step in range(steps):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = network(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step:3}: loss {loss.item():.3f}")


if __name__ == "__main__":
    typer.run(main)
