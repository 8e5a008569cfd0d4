"""Tracing under torch.compile, where Dynamo reads the function's bytecode instead of running it.

Dynamo inlines the function on probe tensors, and so guards on whatever it captures. At compile time the
nodes that this left in Dynamo's graph are copied out and recorded like any other function. Nothing uses
the probes' results, so the compiler drops them.
"""

import operator
import threading
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

from tilework.pointwise.builder import Refusal
from tilework.pointwise.graph import CAPTURED_TENSOR, READS_DATA
from tilework.pointwise.record import Function, as_tensors, probe_shapes, record
from tilework.pointwise.tape import replay
from tilework.runtime import private
from tilework.runtime.errors import TraceError

comptime = private.import_comptime()

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)

_NEEDS_GRAD = torch.ones((), device="cpu", requires_grad=True)
_mailbox = threading.local()  # a compile-time callback has no way to return a value


def trace_in_dynamo(
    fn: Function, dtypes: tuple[torch.dtype, ...], name: str, width: int | None, derivative: bool
) -> str | None:
    """None if a graph break in `fn` has made Dynamo run this function instead of reading it."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    runs = []
    for shape in probe_shapes(None if width is None else operator.index(width)):  # index() makes it static
        probes = [torch.ones(shape, dtype=dtype, device="cpu") for dtype in dtypes]
        if derivative:  # without requires_grad, Dynamo inlines an autograd.Function and loses its backward
            probes = [each * _NEEDS_GRAD if each.is_floating_point() else each.clone() for each in probes]
        results = as_tensors(fn(*[probe.clone() for probe in probes]), name)
        runs.append((probes, [result.clone() for result in results]))  # the last clone marks the end
    comptime(_record_runs)
    text, error = _collect()
    if error:
        raise TraceError(error)
    return text


def _record_runs(context: Any) -> None:
    """Dynamo calls this at compile time, with the locals of `trace_in_dynamo` in `context`."""
    settings = [context.get_local(local).as_python_constant() for local in ("dtypes", "name", "derivative")]
    proxies: Any = context.get_local("runs").as_proxy()
    runs = ((_extract(probes, ends), _fixed(_example(probes[0].node).shape)) for probes, ends in proxies)
    try:
        _mailbox.outcome = record(runs, *settings), ""
    except TraceError as error:  # raised from here, it would be reported as a bug in Dynamo
        _mailbox.outcome = "", str(error)


@torch.compiler.assume_constant_result
def _collect() -> tuple[str, str]:
    return vars(_mailbox).pop("outcome")  # so that no later trace can take it for its own


def _extract(probes: list[torch.fx.Proxy], results: list[torch.fx.Proxy]) -> Function:
    """A function that replays every node that Dynamo recorded between the probes and the results.

    Following the results' operands back would miss in-place operations, whose values no node uses.
    """
    graph = Graph()
    copies = {probe.node: graph.placeholder(f"x{index}") for index, probe in enumerate(probes)}

    def copy_of(node: Node) -> Any:
        if isinstance(_example(node), _SYMBOLIC):
            return _fixed(_example(node))
        if node not in copies:
            raise Refusal(CAPTURED_TENSOR)
        return copies[node]

    node = probes[-1].node
    while node is not results[-1].node:
        node = node.next
        if node.op == "get_attr":
            raise Refusal("calls an autograd.Function or another subgraph")
        if not isinstance(_example(node), _SYMBOLIC):
            copies[node] = graph.node_copy(node, copy_of)
    graph.output([copies[result.node] for result in results])
    return partial(replay, graph)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _fixed(value: Any) -> Any:
    """The present value of a number or shape that Dynamo made dynamic. A change will recompile."""
    if free_unbacked_symbols(value):
        raise Refusal(READS_DATA.format("item"))
    return tuple(map(guard_scalar, value)) if isinstance(value, torch.Size) else guard_scalar(value)
