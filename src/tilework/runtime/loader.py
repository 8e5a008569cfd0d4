"""Turn a Launch into a function of the call's tensors."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
import triton.language as tl

from tilework.runtime.buffer import Buffer
from tilework.runtime.compiler import compile_launch, like, make_descriptor, ordered_arguments
from tilework.runtime.gpu import INTERPRETED, Gpu
from tilework.runtime.launch import Launch, TensorMap, Varying, buffers_in

Tensors = Mapping[str, torch.Tensor]
Runner = Callable[[Tensors], None]


def load(launch: Launch, gpu: Gpu, device: torch.device) -> Runner:
    """Compile and load now, so that whatever can fail does so before a Plan's first launch."""
    arguments = ordered_arguments(launch)
    if INTERPRETED:
        if any(buffer.dtype == torch.bfloat16 for buffer in launch.buffers()):
            raise TypeError("Triton's interpreter computes bfloat16 wrongly; use float16 or float32 with it.")
        return functools.partial(_interpret, launch, arguments)
    start = compile_launch(launch, gpu, device)[launch.blocks, 1, 1]
    bind = _binder(arguments)
    return lambda tensors: start(*bind(tensors))


def _binder(values: Sequence[Any]) -> Callable[[Tensors], tuple[Any, ...]]:
    """Only the arguments that hold a Buffer are visited on each call."""
    holes = [(place, _filler(value)) for place, value in enumerate(values) if buffers_in(value)]
    template = list(values)

    def bind(tensors: Tensors) -> tuple[Any, ...]:
        filled = template.copy()
        for place, fill in holes:
            filled[place] = fill(tensors)
        return tuple(filled)

    return bind


def _filler(value: Any) -> Callable[[Tensors], Any]:
    if isinstance(value, tuple):
        return _binder(value)
    if isinstance(value, TensorMap):
        return lambda tensors: make_descriptor(value, tensors[value.buffer.name])
    # Given a tensor instead of an address, the launcher would ask the driver about it.
    tensor_of = operator.itemgetter(value.name)
    return lambda tensors: tensor_of(tensors).data_ptr()


def _interpret(launch: Launch, arguments: Sequence[Any], tensors: Tensors) -> None:
    def bound(value: Any) -> Any:
        if isinstance(value, tuple):
            return like(value, map(bound, value))
        if isinstance(value, TensorMap):
            return make_descriptor(value, tensors[value.buffer.name])
        if isinstance(value, tl.constexpr) and value.value is None:
            return None
        if isinstance(value, Varying):
            return int(value)
        return tensors[value.name].detach() if isinstance(value, Buffer) else value

    with numpy.errstate(all="ignore"):  # a GPU overflows in silence
        launch.kernel[(launch.blocks,)](*map(bound, arguments))
