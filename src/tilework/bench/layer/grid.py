"""Time the layer's contenders over shapes and token counts."""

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
    # Successive calls read different copies, so that none finds its weights in L2.
    copy_count = _copies_that_fit(shape, max(token_counts), dtype, device, most=4 if graph else 1)
    copies = [shape.random_weights(dtype, generator) for _ in range(copy_count)]
    if scheme is not None:
        copies = [rounded(copies.pop(), scheme) for _ in range(copy_count)]
    stored = copies[0].down.dtype
    contenders = {name: _cycling(build, shape, copies) for name, build in builders.items()}

    for tokens in token_counts:
        x = torch.randn(tokens, shape.hidden, dtype=dtype, device=device, generator=generator)
        logits = [
            torch.randn(tokens, shape.experts, dtype=torch.float32, device=device, generator=generator)
            for _ in range(_calls_in_pass(shape, tokens, stored, device) if graph else 2)
        ]
        inputs = [(call % copy_count, x, call_logits) for call, call_logits in enumerate(logits)]
        check = check_against_float64(x, logits[-1], copies[inputs[-1][0]], shape.k)
        touched = statistics.mean(len(each.topk(shape.k).indices.unique()) for each in logits)
        yield Cell(
            case={"model": shape.name, "tokens": tokens},
            measurements=measure(contenders, inputs, check=check, device=device, graph=graph),
            floor_microseconds=_floor(shape, tokens, touched, stored, device) if graph else None,
            bound_bytes=None if scheme else shape.bound_bytes(tokens, dtype),
        )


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
    # Built on first use, so that a peer which cannot be built is reported like one that cannot run.
    layer_on = functools.cache(lambda copy: build(shape, copies[copy]))
    return lambda copy, x, logits: layer_on(copy)(x, logits)


def _calls_in_pass(shape: Shape, tokens: int, dtype: torch.dtype, gpu: torch.device) -> int:
    """A power of two, like the number of copies, so that the cycle is unbroken from one pass to the next."""
    floor = _floor(shape, tokens, min(shape.experts, tokens * shape.k), dtype, gpu)
    return next((calls for calls in (16, 8, 4) if calls * floor <= _GRAPH_MICROSECONDS), 2)


def _floor(shape: Shape, tokens: int, touched_experts: float, dtype: torch.dtype, gpu: torch.device) -> float:
    """The longer of reading the touched experts and doing the arithmetic, which eight bits halve."""
    bytes_read = round(touched_experts * shape.expert_parameters * dtype.itemsize)
    return ceilings_of(gpu).floor_microseconds(bytes_read, shape.flops(tokens) * dtype.itemsize // 2)
