"""Time the layer's contenders over shapes and token counts."""

import copy
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence

import torch

from tilework.bench.ceilings import ceilings_of
from tilework.bench.layer.cases import Shape, Weights, rounded
from tilework.bench.layer.contenders import Builder
from tilework.bench.layer.reference import check_against_float64
from tilework.bench.machine import free_bytes
from tilework.bench.report import Cell
from tilework.bench.timing import Contender, measure

# Enough calls to hide a graph's own launch, and few enough to keep a burst short.
_GRAPH_MICROSECONDS = 4000
_EAGER_CALLS = 4  # times as many, to hide the synchronisation that ends a pass


def time_shape(
    shape: Shape,
    token_counts: Sequence[int],
    builders: Mapping[str, Builder],
    device: torch.device,
    *,
    dtype: torch.dtype = torch.bfloat16,
    scheme: str | None = None,
    graph: bool = True,
) -> Iterator[Cell]:
    """Yield one cell for each token count. The weights are made once, and quantised by any `scheme`."""
    graph = graph and device.type == "cuda"
    generator = torch.Generator(device).manual_seed(0)
    copies = weight_copies(shape, max(token_counts), dtype, scheme, generator, most=4 if graph else 1)
    contenders = {name: _cycling(build, shape, copies) for name, build in builders.items()}

    for tokens in token_counts:
        inputs = cell_inputs(shape, tokens, dtype, copies, generator, graph)
        last, x, logits = inputs[-1]
        check = check_against_float64(x, logits, copies[last], shape.k)
        touched = statistics.mean(len(each.topk(shape.k).indices.unique()) for *_, each in inputs)
        yield Cell(
            case={"model": shape.name, "tokens": tokens},
            measurements=measure(contenders, inputs, check=check, device=device, graph=graph),
            floor_microseconds=_floor(shape, tokens, touched, copies[0]) if graph else None,
            bound_bytes=None if scheme else shape.bound_bytes(tokens, dtype),
        )


def weight_copies(
    shape: Shape, tokens: int, dtype: torch.dtype, scheme: str | None, generator: torch.Generator, most: int
) -> list[Weights]:
    """Successive calls read different copies, so that none finds its weights in L2."""
    count = _copies_that_fit(shape, tokens, dtype, generator.device, most)
    if scheme is None:
        return [shape.random_weights(dtype, generator) for _ in range(count)]
    first = rounded(shape.random_weights(dtype, generator), scheme)
    return [first, *(copy.deepcopy(first) for _ in range(count - 1))]


def cell_inputs(
    shape: Shape,
    tokens: int,
    dtype: torch.dtype,
    copies: Sequence[Weights],
    generator: torch.Generator,
    graph: bool = True,
) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
    """For each call of a pass: which copy of the weights, x, and logits of its own."""
    device = copies[0].down.device
    x = torch.randn(tokens, shape.hidden, dtype=dtype, device=device, generator=generator)
    calls = 2
    if device.type == "cuda":
        calls = _calls_in_pass(shape, tokens, copies[0]) * (1 if graph else _EAGER_CALLS)
    return [(call % len(copies), x, shape.random_logits(tokens, generator)) for call in range(calls)]


def bytes_needed(shape: Shape, tokens: int, dtype: torch.dtype, copies: int = 1) -> int:
    """The weights, one expert in float64 for the check, and room for the peers' larger intermediates."""
    reference = shape.expert_parameters * torch.float64.itemsize
    return copies * shape.weight_bytes(dtype) + reference + 8 * shape.bound_bytes(tokens, dtype)


def _copies_that_fit(shape: Shape, tokens: int, dtype: torch.dtype, device: torch.device, most: int) -> int:
    free = free_bytes(device)
    for copies in (4, 2, 1):
        if copies <= most and bytes_needed(shape, tokens, dtype, copies) <= free:
            return copies
    raise MemoryError(
        f"Timing {shape.name} at {tokens} tokens needs {bytes_needed(shape, tokens, dtype) / 2**30:.1f} GiB, "
        f"and {free / 2**30:.1f} GiB is free on {device}."
    )


def _cycling(build: Builder, shape: Shape, copies: Sequence[Weights]) -> Contender:
    # All are built on first use, which may still synchronise, and whose failure is reported.
    layers = functools.cache(lambda: [build(shape, each) for each in copies])
    return lambda copy, x, logits: layers()[copy](x, logits)


def _calls_in_pass(shape: Shape, tokens: int, weights: Weights) -> int:
    """A power of two, like the number of copies, so that the cycle is unbroken from one pass to the next."""
    floor = _floor(shape, tokens, min(shape.experts, tokens * shape.k), weights)
    return next((calls for calls in (16, 8, 4) if calls * floor <= _GRAPH_MICROSECONDS), 2)


def _floor(shape: Shape, tokens: int, touched_experts: float, weights: Weights) -> float:
    """The longer of reading the touched experts and doing the arithmetic, which 8-bit MMAs halve."""
    bytes_read = round(touched_experts * (weights.gate_up.nbytes + weights.down.nbytes) / shape.experts)
    flops = shape.flops(tokens) * (weights.down.itemsize if torch.is_tensor(weights.down) else 2) // 2
    return ceilings_of(weights.down.device).floor_microseconds(bytes_read, flops)
