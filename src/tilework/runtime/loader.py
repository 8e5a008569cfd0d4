"""Turn a Launch into a function of the call's addresses."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
import triton.language as tl

from tilework.runtime.buffer import Buffer
from tilework.runtime.compiler import compile_launch, like, make_descriptor, ordered_arguments
from tilework.runtime.gpu import INTERPRETED, Gpu
from tilework.runtime.launch import Launch, TensorMap, Varying, buffers_in

# By name, each Buffer's address; for the interpreter, its tensor. Given a tensor, Triton's launcher would ask
# the driver about it.
Places = Mapping[str, Any]
Runner = Callable[[Places, int], None]  # also takes the stream

_CACHED_DESCRIPTORS = 256  # of a launch: one for each layer that shares its Plan


def load(launch: Launch, gpu: Gpu, device: torch.device) -> Runner:
    """Compile and load now, so that whatever can fail does so before a Plan's first launch."""
    arguments = ordered_arguments(launch)
    if INTERPRETED:
        if any(buffer.dtype == torch.bfloat16 for buffer in launch.buffers()):
            raise TypeError("Triton's interpreter computes bfloat16 wrongly; use float16 or float32 with it.")
        return functools.partial(_interpret, launch, arguments)
    start = compile_launch(launch, gpu, device)[launch.blocks, 1, 1]
    bind = _binder(arguments)
    return lambda places, stream: start(*bind(places), stream=stream)


def _binder(values: Sequence[Any]) -> Callable[[Places], tuple[Any, ...]]:
    """Only the arguments that hold a Buffer are visited on each call."""
    holes = [(place, _filler(value)) for place, value in enumerate(values) if buffers_in(value)]
    template = list(values)

    def bind(places: Places) -> tuple[Any, ...]:
        filled = template.copy()
        for place, fill in holes:
            filled[place] = fill(places)
        return tuple(filled)

    return bind


class _Memory(NamedTuple):
    """All that a descriptor asks of a tensor. It keeps none alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _filler(value: Any) -> Callable[[Places], Any]:
    if isinstance(value, tuple):
        return _binder(value)
    if not isinstance(value, TensorMap):
        return operator.itemgetter(value.name)

    @functools.lru_cache(_CACHED_DESCRIPTORS)
    def descriptor_at(address: int) -> Any:
        return make_descriptor(value, _Memory(address, value.buffer.dtype))

    return lambda places: descriptor_at(places[value.buffer.name])


def _interpret(launch: Launch, arguments: Sequence[Any], tensors: Places, stream: int) -> None:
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
