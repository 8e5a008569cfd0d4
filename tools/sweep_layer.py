"""Sweep the layer's two products. Run as `python tools/sweep_layer.py [bf16] [int8] [fp8] [fp8-block]`."""

import functools
import sys
from dataclasses import replace

import torch
from sweep import Cell, sweep

import tilework as tw
from tilework.bench.layer.cases import SHAPES, Shape
from tilework.moe.quantize import SCHEMES


def tiles(text: str) -> tw.GemmPolicy:
    """As in "tma direct 128x256x64 w8 s4 b8 k1 o0 f0": warps, stages, band, split-K, overlap, fast sums."""
    pipeline, epilogue, shape, *rest = text.split()
    given = {"w": 4, "s": 4, "b": 1, "k": 1, "o": 0, "f": 0} | {word[0]: int(word[1:]) for word in rest}
    *counts, overlap, fast = given.values()
    return tw.GemmPolicy(
        pipeline, epilogue, *map(int, shape.split("x")), *counts, False, overlap > 0, fast > 0
    )


@functools.lru_cache(1)
def experts_of(shape: Shape, scheme: str, device: str) -> list[tw.Experts]:
    def weight(outputs: int, inputs: int) -> torch.Tensor:
        blank = torch.empty(shape.experts, outputs, inputs, dtype=torch.bfloat16, device=device)
        return blank.normal_(std=inputs**-0.5)

    hidden, intermediate = shape.hidden, shape.intermediate
    if scheme == "bf16":
        return [tw.Experts(weight(2 * intermediate, hidden), weight(hidden, intermediate)) for _ in range(4)]

    def codes(name: str, outputs: int, inputs: int) -> dict[str, torch.Tensor]:
        blocks = (outputs // 128, inputs // 128) if scheme == "fp8-block" else (outputs,)
        scale = torch.full((shape.experts, *blocks), inputs**-0.5 / 25, device=device)
        return {
            name: weight(outputs, inputs).mul_(25 * inputs**0.5).to(SCHEMES[scheme]),
            f"{name}_scale": scale,
        }

    return [
        tw.Experts(**codes("gate_up", 2 * intermediate, hidden), **codes("down", hidden, intermediate))
        for _ in range(4)
    ]


def layer_cell(model: str, tokens: int, policies, scheme: str = "bf16") -> Cell:
    shape = SHAPES[model]

    def inputs(device: str) -> list[tuple]:
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        calls = 16 if tokens == 1 else 4 if tokens <= 1024 else 1 if model == "mixtral" else 2
        copies = experts_of(shape, scheme, device)
        logits = torch.randn(calls, tokens, shape.experts, device=device)
        return [(x, logits[call].clone(), copies[call % 4], shape.k) for call in range(calls)]

    return Cell(
        f"{scheme} {model} {tokens}", functools.partial(tw.moe_layer, renormalize=True), inputs, policies
    )


def both_products(texts: list[str]):
    """Each launch is timed alone too, so one trial serves both. A final "gather" turns scattering off."""

    def policies(default: tw.MoePolicy) -> dict[str, tw.MoePolicy]:
        chosen = {text: tiles(text.removesuffix(" gather")) for text in texts}
        return {
            text: replace(default, gate_up=each, down=each, scatter=not text.endswith("gather"))
            for text, each in chosen.items()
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

FEW_BYTES = [
    f"swapped direct 16x{rest} o1"
    for rest in (
        "64x128 s4",
        "64x128 s8",
        "64x256 s3",
        "64x256 s6",
        "64x512 s3",
        "32x256",
        "32x512",
        "128x128",
        "128x256 s3",
    )
]
SOME_BYTES = [
    "swapped direct 32x64x256 o1",
    "swapped direct 32x128x128 o1",
    "swapped direct 64x128x128 o1",
    "tma direct 64x128x128 s3 o1",
    "tma direct 64x128x128 s4 o1",
    "tma direct 64x128x256 s4 o1",
    "tma direct 64x256x128 w8 s3 o1",
]
MANY_BYTES = [
    "tma direct 128x256x128 w8 b8 f1",
    "tma direct 128x256x128 w8 b8 o1 f1",
    "tma direct 128x128x128 s3 b8 f1",
    "tma direct 128x128x128 w8 s3 b8 f1",
    "tma direct 128x128x128 w8 s3 b8",
    "tma direct 64x128x128 s3 b16",
    "hopper cshuffle 128x256x128 w8 b8 f1",
    "hopper cshuffle 128x256x128 w8 b8 f1 gather",
    "hopper cshuffle 128x128x128 w8 s6 b8 f1 gather",
]
EIGHT_BIT_TRIALS = {
    1: FEW_BYTES,
    16: FEW_BYTES,
    128: FEW_BYTES + SOME_BYTES,
    1024: SOME_BYTES[2:] + MANY_BYTES,
    8192: MANY_BYTES,
}

if __name__ == "__main__":
    sweep(
        [
            layer_cell(model, tokens, both_products(texts), scheme)
            for scheme in sys.argv[1:] or ["bf16"]
            for model in ("qwen3", "olmoe", "dsv3", "mixtral")
            for tokens, texts in (TRIALS if scheme == "bf16" else EIGHT_BIT_TRIALS).items()
        ]
    )
