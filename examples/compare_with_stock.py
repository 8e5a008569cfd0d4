"""Compare a transformers MoE model on Tilework with the same model on stock experts.

python examples/compare_with_stock.py accuracy ibm-granite/granite-3.1-1b-a400m-instruct
python examples/compare_with_stock.py decoding ibm-granite/granite-3.1-1b-a400m-instruct

With `--quantized FOLDER`, Tilework runs what `tilework quantize` wrote there, and stock runs the original.
"""

import statistics
import time

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import tilework.hf

KL_LIMIT = 1e-4

TEXT = """\
The ferry left at a quarter past six, before the bakery had opened, and Marta spent the crossing counting
gulls. She had not been back to the island for eleven years. Her brother had written that the roof of the
boathouse was giving way, that the council wanted an answer by March, and that he would not decide alone.

A tide is the sea's response to the uneven pull of the Moon and the Sun. Because the Earth turns beneath two
bulges of water, most coasts see two high tides a day, about twelve hours and twenty-five minutes apart. When
the Sun and Moon line up, the range is at its greatest; when they stand at right angles, it is at its least.

To find the mean of a list without holding it all in memory, keep a count and a running estimate:

    def running_mean(values):
        mean = 0.0
        for count, value in enumerate(values, start=1):
            mean += (value - mean) / count
        return mean

If a train covers 180 kilometres in an hour and a half, its average speed is 120 kilometres an hour. At that
rate, the remaining 300 kilometres will take two and a half hours, so it should arrive shortly before noon.

Pour la soupe, faites revenir deux oignons dans du beurre, ajoutez les pommes de terre et couvrez d'eau.
Laissez cuire vingt minutes, puis salez et servez avec du pain.
"""

app = typer.Typer(add_completion=False)


def load(name: str, dtype: torch.dtype, device: str) -> tuple[PreTrainedModel, torch.Tensor]:
    """The model on its default experts, and TEXT in its tokens."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).requires_grad_(False)
    if not any(hasattr(module, "is_concatenated") for module in model.modules()):
        raise SystemExit(f"{name} does not use transformers' experts hook, so there is nothing to compare.")
    return model, AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device)


def switch(model: PreTrainedModel, experts: str) -> None:
    """The setter can do nothing in silence, and stock would then be compared with itself."""
    model.set_experts_implementation(experts)
    hooked = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    if any(module.config._experts_implementation != experts for module in hooked):
        raise SystemExit(f"transformers did not switch the model's experts to {experts}.")


@app.command()
def accuracy(name: str, quantized: str | None = None, device: str = "cpu") -> None:
    """Mean KL divergence of the next-token distributions from stock eager's.

    In fp32, where only the order of sums differs; a quantised model in bf16, as it is served.
    """
    model, tokens = load(name, torch.bfloat16 if quantized else torch.float32, device)
    switch(model, "eager")
    stock = model(tokens).logits[0].double().log_softmax(-1)
    if quantized:
        model = tilework.hf.load(quantized, dtype=torch.bfloat16, device=device).requires_grad_(False)
    switch(model, "tilework")
    ours = model(tokens).logits[0].double().log_softmax(-1)

    kl = (stock.exp() * (stock - ours)).sum(-1)
    print(f"KL from eager over {len(kl)} tokens: mean {kl.mean():.1e}, largest {kl.max():.1e}")
    if not quantized and not kl.mean() < KL_LIMIT:
        raise SystemExit(f"The mean should be under {KL_LIMIT:.0e}.")


@app.command()
def decoding(name: str, quantized: str | None = None, device: str = "cpu", steps: int = 48) -> None:
    """Tokens a second in bf16. The contenders decode the same text, taking turns at every token."""
    original, tokens = load(name, torch.bfloat16, device)
    ours = original
    if quantized:
        ours = tilework.hf.load(quantized, dtype=torch.bfloat16, device=device).requires_grad_(False)
    contenders = list(dict.fromkeys(["tilework", original.config._experts_implementation, "eager"]))
    caches = {experts: DynamicCache(config=original.config) for experts in contenders}
    seconds: dict[str, list[float]] = {experts: [] for experts in contenders}

    prompt, continuation = tokens[:, :16], tokens[:, 16 : 16 + steps]
    for chunk in (prompt, *continuation.split(1, dim=1)):
        contenders = contenders[1:] + contenders[:1]
        for experts in contenders:
            model = ours if experts == "tilework" else original
            switch(model, experts)
            start = time.perf_counter()
            model(chunk, past_key_values=caches[experts]).logits[0, -1].argmax().item()
            seconds[experts].append(time.perf_counter() - start)

    rates = {experts: 1 / statistics.median(times[1:]) for experts, times in seconds.items()}
    for experts, rate in rates.items():
        ratio = "" if experts == "tilework" else f"  (Tilework is {rates['tilework'] / rate:.2f}x)"
        print(f"{experts:>12}: {rate:5.1f} tokens/s{ratio}")


if __name__ == "__main__":
    app()
