"""Time the layer's forward and backward passes together, and find what it holds between them."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights
from tilework.bench.layer.contenders import Builder
from tilework.bench.layer.grid import weight_copies
from tilework.bench.layer.reference import plain_layer, plain_routing
from tilework.bench.report import Cell
from tilework.bench.timing import Check, measure, relative_error

_CALLS = 4  # in a pass, so that the host runs ahead of the GPU as it does in a model
_TOLERANCE = 0.03  # right layers stay under 0.01 in bf16


class TrainingCase(NamedTuple):
    x: torch.Tensor
    logits: torch.Tensor
    weights: Weights
    upstream: torch.Tensor
    check: Check  # of the gradients, in the order of `both_passes`

    @torch.enable_grad()
    def both_passes(self, layer: Layer) -> tuple[torch.Tensor, ...]:
        leaves = self.x, self.logits, self.weights.gate_up, self.weights.down
        return torch.autograd.grad(layer(self.x, self.logits), leaves, self.upstream)


def training_case(shape: Shape, tokens: int, device: torch.device) -> TrainingCase:
    """Random, in bf16, with gradients for x, the logits and both weights."""
    generator = torch.Generator(device).manual_seed(0)
    (weights,) = weight_copies(shape, tokens, torch.bfloat16, None, generator, most=1)
    x, upstream = torch.randn(
        2, tokens, shape.hidden, dtype=torch.bfloat16, device=device, generator=generator
    )
    logits = shape.random_logits(tokens, generator)
    check = _check(x, logits, weights, shape.k, upstream)
    x, *_ = (each.requires_grad_() for each in (x.clone(), logits, weights.gate_up, weights.down))
    return TrainingCase(x, logits, weights, upstream, check)


def time_training(shape: Shape, tokens: int, builders: Mapping[str, Builder], device: torch.device) -> Cell:
    """By the wall clock."""
    given = training_case(shape, tokens, device)
    layers = {name: build(shape, given.weights) for name, build in builders.items()}
    contenders = {name: functools.partial(given.both_passes, layer) for name, layer in layers.items()}
    results = measure(contenders, [()] * _CALLS, check=given.check, device=device, graph=False)
    case: dict[str, str | int] = {"model": shape.name, "tokens": tokens}
    if device.type == "cuda":
        working = (name for name in layers if not results[name].failure)
        case |= {
            f"{name} holds MiB": round(_held(layers[name], given.x, given.logits) / 2**20) for name in working
        }
    return Cell(case, results)


@torch.enable_grad()
def _held(layer: Layer, x: torch.Tensor, logits: torch.Tensor) -> int:
    """Bytes, the output included."""
    before = torch.cuda.memory_stats(x.device)["requested_bytes.all.current"]
    _output = layer(x, logits)
    return torch.cuda.memory_stats(x.device)["requested_bytes.all.current"] - before


@torch.enable_grad()
def _check(x: torch.Tensor, logits: torch.Tensor, weights: Weights, k: int, upstream: torch.Tensor) -> Check:
    """In float64: the gradients of a few tokens, and those of the first token's first expert."""
    shares, ids = plain_routing(logits.double(), k)
    few = [each[:32].double().requires_grad_() for each in (x, logits)]
    of_tokens = torch.autograd.grad(plain_layer(few[0], few[1], weights, k), few, upstream[:32].double())

    expert = int(ids[0, 0])
    rows, slots = torch.where(ids == expert)
    own = [stack[expert, None].double().requires_grad_() for stack in (weights.gate_up, weights.down)]
    alone = plain_layer(x[rows].double(), shares.new_zeros(len(rows), 1), Weights(own[0], own[1]), 1)
    of_expert = torch.autograd.grad(alone, own, upstream[rows] * shares[rows, slots, None])

    def error_of(found: tuple[torch.Tensor, ...]) -> float:
        ours = (found[0][:32], found[1][:32], found[2][expert], found[3][expert])
        pairs = list(zip(ours, (*of_tokens, *of_expert), strict=True))
        if k == 1:  # the one weight is always 1, so the logits' gradient is zero
            del pairs[1]
        return max(relative_error(actual.flatten(), expected.flatten()) for actual, expected in pairs)

    return Check(error_of, _TOLERANCE)
