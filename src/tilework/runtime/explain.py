"""See what a call would launch, without running it."""

from collections.abc import Callable
from typing import Any

import torch

from tilework.runtime import private
from tilework.runtime.checks import check_type
from tilework.runtime.dispatch import is_traced
from tilework.runtime.gpu import gpu_of, named_gpu
from tilework.runtime.operator import OPERATORS, Operator
from tilework.runtime.plan import Plan


def explain(operator: Callable[..., Any], *args: Any, gpu: str | None = None, **kwargs: Any) -> Plan:
    """Return the Plan of `operator(*args, **kwargs)`. Its `policy` can be edited and passed as `policy=`.

    The Plan is for the GPU that holds the tensors, or for the one that `gpu` names, such as "h100". With a
    name, the tensors may be anywhere, the meta device included.
    """
    check_type("gpu", gpu, str, optional=True)
    if not callable(operator):
        raise TypeError(f"operator is of type {type(operator).__name__}; pass a function such as tw.gemm.")
    chosen = None if gpu is None else named_gpu(gpu)
    call = _first_call(operator, *args, **kwargs)
    device = next(x.device for x in private.tree_leaves(call.arguments) if isinstance(x, torch.Tensor))
    chosen = chosen or (None if device.type == "meta" else gpu_of(device))
    if chosen is None:
        raise ValueError(
            f"The tensors are on {device}, where nothing is launched; pass gpu='h100' or another."
        )
    return call.operator.plan(chosen, *call.arguments)


def rehearse(function: Callable[..., Any], *args: Any) -> None:
    """Raise what the operator that `function` calls would raise, and run nothing."""
    if not is_traced():  # under torch.compile, the operator's fake implementation makes the same checks
        call = _first_call(function, *args)
        call.operator.check(*call.arguments)


def warm_up(most: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Compile and load what this call needs with any number of tokens up to `most`, and run nothing."""
    call = _first_call(function, *args, **kwargs)
    call.operator.warm_up(most, *call.arguments)


def problem_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The Problem of the operator that `function` calls."""
    call = _first_call(function, *args, **kwargs)
    return call.operator.problem(*call.arguments)


def stage(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Plan, dict[str, torch.Tensor]]:
    """The Plan of the operator that `function` calls, and the tensors to run it on, by Buffer name."""
    call = _first_call(function, *args, **kwargs)
    return call.operator.stage(*call.arguments)


class _Call(Exception):
    def __init__(self, operator: Operator, arguments: tuple[Any, ...]) -> None:
        self.operator, self.arguments = operator, arguments


class _StopAtOperator(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in OPERATORS:
            return func(*args, **(kwargs or {}))
        fills_out = not isinstance(args[0], str)  # only the `_into` form starts with a list of outputs
        raise _Call(OPERATORS[func], args if fills_out else ((), *args))


def _first_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Call:
    """Run `function` up to its first Tilework operator, and return that call without making it."""
    try:
        with private.with_dispatch_mode(_StopAtOperator()), torch.no_grad():
            function(*args, **kwargs)
    except _Call as call:
        # Its traceback would make a cycle of the callers' frames, and keep their tensors until a collection.
        return call.with_traceback(None)
    raise ValueError(f"operator is {function!r}, which ran no Tilework operator; pass one such as tw.gemm.")
