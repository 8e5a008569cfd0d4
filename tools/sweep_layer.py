"""Sweep the layer's two products. Run as `python tools/sweep_layer.py`."""

import functools
from dataclasses import replace

import torch
from sweep import Cell, sweep

import tilework as tw
from tilework.bench.layer.cases import SHAPES, Shape


def tiles(text: str) -> tw.GemmPolicy:
    """As in "tma direct 128x256x64 w8 s4 b8 k1 o0": warps, stages, band, split-K and overlap."""
    pipeline, epilogue, shape, *rest = text.split()
    given = {"w": 4, "s": 4, "b": 1, "k": 1, "o": 0} | {word[0]: int(word[1:]) for word in rest}
    *counts, overlap = given.values()
    return tw.GemmPolicy(pipeline, epilogue, *map(int, shape.split("x")), *counts, overlap=bool(overlap))


@functools.lru_cache(1)
def experts_of(shape: Shape, device: str) -> list[tw.Experts]:
    def weight(outputs: int, inputs: int) -> torch.Tensor:
        blank = torch.empty(shape.experts, outputs, inputs, dtype=torch.bfloat16, device=device)
        return blank.normal_(std=inputs**-0.5)

    hidden, intermediate = shape.hidden, shape.intermediate
    return [tw.Experts(weight(2 * intermediate, hidden), weight(hidden, intermediate)) for _ in range(4)]


def layer_cell(model: str, tokens: int, policies) -> Cell:
    shape = SHAPES[model]

    def inputs(device: str) -> list[tuple]:
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        calls = 16 if tokens == 1 else 4 if tokens <= 1024 else 1 if model == "mixtral" else 2
        copies = experts_of(shape, device)
        logits = torch.randn(calls, tokens, shape.experts, device=device)
        return [(x, logits[call].clone(), copies[call % 4], shape.k) for call in range(calls)]

    return Cell(f"{model} {tokens}", functools.partial(tw.moe_layer, renormalize=True), inputs, policies)


def both_products(texts: list[str]):
    """Each launch is timed alone too, so one trial serves both. A final "gather" turns scattering off."""

    def policies(default: tw.MoePolicy) -> dict[str, tw.MoePolicy]:
        chosen = {text: tiles(text.removesuffix(" gather")) for text in texts}
        trials = {
            text: replace(default, gate_up=each, down=each, scatter=not text.endswith("gather"))
            for text, each in chosen.items()
        }
        routing = replace(default.routing, warps=max(1, default.routing.warps // 2))
        sorting = replace(default.sorting, warps=2 * default.sorting.warps)
        return trials | {
            "half the routing warps, twice the sorting": replace(default, routing=routing, sorting=sorting)
        }

    return policies


FEW_ROWS = [
    f"swapped direct 16x{rest} o1"
    for rest in ("32x256 s3", "32x256", "32x128 s6", "64x128 s6", "64x256 s3", "64x64 s6", "128x128 s3")
] + ["swapped direct 16x64x128", "swapped direct 16x128x64 o1", "swapped direct 16x128x128 w8 o1"]
ONE_TOKEN = [f"swapped direct 16x{rest} o1" for rest in ("64x128 k2", "64x128 k4", "16x256 w2", "16x512 s3")]
SOME_ROWS = [
    "swapped direct 32x64x128 o1",
    "swapped direct 32x128x128 s3 o1",
    "swapped direct 32x128x64 o1",
    "swapped direct 64x128x64 o1",
    "swapped direct 64x128x128 w8 o1",
    "tma direct 64x128x64 s3 o1",
    "tma direct 64x128x64 o1",
    "tma direct 64x128x128 o1",
    "tma direct 64x256x64 w8 o1",
]
MANY_ROWS = [
    "tma direct 128x256x64 w8 b8 o1",
    "tma cshuffle 128x256x64 w8 b8",
    "tma direct 128x128x64 s3 b8",
    "tma direct 128x128x64 w8 s3 b8",
    "hopper cshuffle 128x256x64 w8 b1",
    "hopper cshuffle 128x256x64 w8 b8",
    "hopper cshuffle 128x256x64 w8 b16 o1",
    "hopper cshuffle 128x256x64 w8 b8 gather",
    "hopper cshuffle 128x256x64 w8 b1 gather",
    "hopper direct 128x256x64 w8 b8",
    "hopper cshuffle 128x128x64 w8 s6 b8 gather",
]
TRIALS = {
    1: FEW_ROWS + ONE_TOKEN,
    16: FEW_ROWS,
    128: FEW_ROWS + SOME_ROWS + MANY_ROWS[5:6],
    1024: SOME_ROWS[3:] + MANY_ROWS,
    8192: MANY_ROWS,
}

if __name__ == "__main__":
    models = ("qwen3", "olmoe", "dsv3", "mixtral")
    sweep([layer_cell(model, tokens, both_products(TRIALS[tokens])) for model in models for tokens in TRIALS])
