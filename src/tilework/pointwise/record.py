"""Runs a function on fake tensors and records what it does, as a program."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tilework.pointwise.builder import Refusal
from tilework.pointwise.graph import READS_DATA, lower_graph
from tilework.pointwise.lowerings import decompositions
from tilework.runtime.errors import TraceError

Function = Callable[..., Any]
Shape = tuple[int, int]


def probe_shapes(width: int | None) -> tuple[Shape, Shape]:
    """Two shapes, because a function that reads its argument's shape records a different program on each."""
    return (2, width or 4), (3, width or 6)


def record(runs: Iterable[tuple[Function, Shape]], dtypes: tuple[torch.dtype, ...], name: str) -> str:
    """The one program that all of the runs compute."""
    try:
        # The caller's modes must not change what is recorded.
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), torch.device("cpu"):
            texts = {lower_graph(_to_graph(fn, dtypes, shape, name), dtypes, shape) for fn, shape in runs}
        if len(texts) > 1:
            raise Refusal("depends on its arguments' shape, or changes from call to call")
    except Refusal as refusal:
        raise TraceError(f"Cannot trace {name}: it {refusal}.") from refusal.__cause__
    return texts.pop()


def as_tensors(result: object, name: str) -> list[torch.Tensor]:
    results = list(result) if isinstance(result, (tuple, list)) else [result]
    if not results or not all(isinstance(item, torch.Tensor) for item in results):
        raise TraceError(f"Cannot trace {name}: it must return a tensor or a tuple of tensors.")
    return results


def _to_graph(fn: Function, dtypes: tuple[torch.dtype, ...], shape: Shape, name: str) -> torch.fx.GraphModule:
    def call(*probes: torch.Tensor) -> list[torch.Tensor]:
        return as_tensors(fn(*(probe.clone() for probe in probes)), name)  # it may work in place

    recorder = make_fx(
        torch.func.functionalize(call), decompositions(), tracing_mode="fake", _allow_non_fake_inputs=True
    )
    try:
        return recorder(*(torch.empty(shape, dtype=dtype) for dtype in dtypes))
    except TraceError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise Refusal(READS_DATA) from error
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise Refusal(f"fails on {len(dtypes)} argument(s) of shape {shape}: {reason}") from error
