"""Fine-tune a model's int4 experts with LoRA, then merge the adapter and save a folder that can be served.

pip install peft
python examples/qlora.py granite-tuned
TILEWORK_VLLM=1 vllm serve granite-tuned/merged

`--scheme none` trains on floats, and with `--experts grouped_mm` too, on stock transformers and PEFT.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import tilework.hf

HELD_OUT = 4  # windows, from the text's end


def main(
    out: Path,
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    text: Path | None = None,
    device: str = "cuda" if torch.cuda.is_available() else "cpu",
    scheme: str = "int4",
    experts: str = "tilework",
    steps: int = 20,
    window: int = 256,
    rank: int = 8,
    rate: float = 3e-4,
) -> None:
    """Teach MODEL a TEXT file, or a chapter of Python's manual. Writes OUT/adapter and OUT/merged."""
    if (out / "merged").exists():
        raise SystemExit(f"{out} holds an earlier run; choose another folder.")
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text.read_text() if text else topics["specialnames"], return_tensors="pt").input_ids[0]
    if len(tokens) < (least := (HELD_OUT + 1) * window):
        raise SystemExit(f"The text has {len(tokens)} tokens, and needs {least}.")
    windows = tokens.to(device).unfold(0, window, window)
    seen, held_out = windows[:-HELD_OUT], windows[-HELD_OUT:]

    @torch.no_grad()
    def report(stage: str, network: torch.nn.Module) -> None:
        loss = network.eval()(held_out, labels=held_out, use_cache=False).loss
        print(f"{stage:<16} held-out loss {loss:.3f}", flush=True)

    dtype = torch.float32 if device == "cpu" else torch.bfloat16  # most CPUs are slow in bf16
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=targets)
    options = {"scheme": None if scheme == "none" else scheme, "experts_implementation": experts}
    network = get_peft_model(tilework.hf.load(model, dtype=dtype, device=device, **options), config)
    optimizer = torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], rate)
    report("Before training", network)
    order = torch.randperm(len(seen))
    for step in range(1, steps + 1):
        batch = seen[order[step % len(seen)], None]
        network.train()(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == steps:
            report(f"After step {step}", network)
    network.save_pretrained(out / "adapter")
    network = network.merge_and_unload()
    report("Merged", network)
    network.bfloat16().save_pretrained(out / "merged")
    tokenizer.save_pretrained(out / "merged")


if __name__ == "__main__":
    typer.run(main)
