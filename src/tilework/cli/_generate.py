"""`tilework generate`: stream a transformers model's answer."""

import itertools
import statistics
import time
from typing import TYPE_CHECKING, Annotated

import typer

from tilework.cli._terminal import (
    SCHEME_NAMES,
    DeviceOption,
    fail,
    in_flags,
    needing_transformers,
    resolve_device,
)

if TYPE_CHECKING:
    import torch
    from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase


def generate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(help="Sent through the model's chat template, if it has one.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    dtype: Annotated[str, typer.Option(help="bf16, fp16, fp32, or auto for the checkpoint's.")] = "auto",
    device: DeviceOption = None,
    experts: Annotated[
        str, typer.Option(help="To compare, name a stock implementation such as eager or grouped_mm.")
    ] = "tilework",
    scheme: Annotated[
        str | None, typer.Option(help=f"Convert float experts as they load: {SCHEME_NAMES}.")
    ] = None,
    compile: Annotated[
        bool, typer.Option("--compile", help="Fuse the CUDA graph's small kernels with torch.compile first.")
    ] = False,
) -> None:
    """Stream an MoE model's answer, then its speed.

    Decoding is greedy, and from a CUDA graph where the model allows. The answer goes to standard output, and
    everything else to standard error.
    """
    target = resolve_device(device)
    with needing_transformers():
        from tilework.hf._errors import as_one_sentence
        from tilework.hf._loading import Source, model_dtype

    try:
        precision, source = model_dtype(dtype), Source(model, experts, scheme=scheme)
        tokenizer, network = source.tokenizer(), source.model(precision, target)
        with as_one_sentence("Cannot encode the prompt"):
            inputs = _encode(tokenizer, prompt, network.get_input_embeddings().num_embeddings)
        with as_one_sentence(f"Cannot generate with {experts} experts"):
            (first, *later), why_not = _stream_answer(
                network, tokenizer, inputs.to(target), max_tokens, compile
            )
    except ValueError as error:
        fail(in_flags(error, dtype="--dtype", scheme="--scheme"))

    summary = f"Experts: {experts}, on {target}. First token after {first:.2f} s"
    if later:
        # The median, because the first steps on a GPU may compile kernels.
        summary += f", then {len(later)} more at {1 / statistics.median(later):.1f} tokens/s"
    graph = f"No CUDA graph, because {why_not}" if why_not else "Decoded from a CUDA graph"
    typer.echo(f"\n{summary}. {graph}.", err=True)


def _encode(tokenizer: "PreTrainedTokenizerBase", prompt: str, vocabulary: int) -> "BatchEncoding":
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the tokenizer finds no tokens in it")
    if (largest := int(inputs["input_ids"].max())) >= vocabulary:
        raise ValueError(f"the tokenizer gives token {largest}, but the model has only {vocabulary}")
    return inputs


def _stream_answer(
    model: "PreTrainedModel",
    tokenizer: "PreTrainedTokenizerBase",
    inputs: "BatchEncoding",
    max_tokens: int,
    compile: bool,
) -> tuple[list[float], str | None]:
    """Print the answer as it comes. Return the seconds that each token took, and why no graph was used."""
    from transformers import TextStreamer

    from tilework.hf._generating import generate_and_explain

    arrivals: list[float] = []  # the prompt's, then each new token's

    class TimedStreamer(TextStreamer):
        def put(self, value: "torch.Tensor") -> None:
            arrivals.append(time.perf_counter())
            super().put(value)

    # clean_up_tokenization_spaces would alter the answer, and makes some tokenizers warn mid-stream.
    streamer = TimedStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    _, why_not = generate_and_explain(
        model,
        compile=compile,
        input_ids=inputs["input_ids"],
        attention_mask=inputs.get("attention_mask"),
        max_new_tokens=max_tokens,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )
    return [end - start for start, end in itertools.pairwise(arrivals)], why_not
