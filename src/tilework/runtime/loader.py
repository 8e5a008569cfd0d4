"""Turn a Launch into a function of the call's addresses."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
import triton.language as tl

from tilework.runtime import private
from tilework.runtime.buffer import Buffer
from tilework.runtime.compiler import compile_launch, like, make_descriptor, ordered_arguments
from tilework.runtime.counts import Count, at
from tilework.runtime.gpu import INTERPRETED, Gpu
from tilework.runtime.launch import Launch, TensorMap, Varying

# Each Buffer's address, by name; in the interpreter, its tensor. Addresses are faster, since Triton's
# launcher queries the driver about each tensor that it is given.
Places = Mapping[str, Any]
SIZES = "sizes of the call"  # among the Places: the values of a size class's Counts
Runner = Callable[[Places, int], None]  # also takes the stream

_CACHED_DESCRIPTORS = 1024  # TMA descriptors for each launch: one for each layer and token count in use


def load(launch: Launch, gpu: Gpu, device: torch.device) -> Runner:
    """Compile and load now, so that whatever can fail does so before a Plan's first launch."""
    arguments = ordered_arguments(launch)
    if INTERPRETED:
        # A scale is only widened, which the interpreter gets right.
        if any(each.dtype == torch.bfloat16 and not each.name.endswith("scale") for each in launch.buffers()):
            raise TypeError("Triton's interpreter computes bfloat16 wrongly; use float16 or float32 with it.")
        return functools.partial(_interpret, launch, arguments)
    return _runner(compile_launch(launch, gpu, device), launch.blocks, arguments)


def _runner(kernel: Any, blocks: int, arguments: Sequence[Any]) -> Runner:
    """Generate the launch as one expression. Walking nested arguments on each call would double host time.

    It skips Triton's launch hooks for the same reason. The source holds generated names, never users' text.
    """
    scope: dict[str, Any] = {"kernel": kernel}  # this reference keeps the kernel loaded

    def named(value: Any) -> str:
        scope[name := f"v{len(scope)}"] = value
        return name

    def expression(value: Any) -> str:
        if isinstance(value, Count):
            return f"{sizes}[{value.place}]"
        if isinstance(value, Buffer):
            return f"places[{named(value.name)}]" + (f" + {named(value.offset)}" if value.offset else "")
        if isinstance(value, TensorMap):
            numbers = (*value.buffer.shape, *value.buffer.strides)
            counts = tuple(each for each in numbers if isinstance(each, Count))
            return f"{named(_descriptors(value, counts))}({expression(value.buffer)}, {expression(counts)})"
        parts = list(map(expression, value)) if isinstance(value, tuple) else []
        return named(value) if all(part in scope for part in parts) else f"({', '.join(parts)},)"

    sizes = f"places[{named(SIZES)}]"

    run, handles = private.load_kernel(kernel)
    passed = ", ".join(map(expression, (*handles, *arguments)))
    call = f"{named(run)}({expression(blocks)}, 1, 1, stream, {passed})"
    return eval(f"lambda places, stream: {call}", scope)


class _Memory(NamedTuple):
    """Stands in for a tensor in a TMA descriptor, so that a cached descriptor keeps no tensor alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _descriptors(tensor_map: TensorMap, counts: Sequence[Count]) -> Callable[..., Any]:
    @functools.lru_cache(_CACHED_DESCRIPTORS)
    def descriptor_at(address: int, values: Sequence[int]) -> Any:
        sizes: Any = {count.place: value for count, value in zip(counts, values, strict=True)}
        return make_descriptor(tensor_map, _Memory(address, tensor_map.buffer.dtype), sizes)

    return descriptor_at


def _interpret(launch: Launch, arguments: Sequence[Any], tensors: Places, stream: int) -> None:
    def bound(value: Any) -> Any:
        if isinstance(value, tuple):
            return like(value, map(bound, value))
        if isinstance(value, TensorMap):
            return make_descriptor(value, bound(value.buffer), tensors[SIZES])
        if isinstance(value, tl.constexpr) and value.value is None:
            return None
        if isinstance(value, Buffer):
            tensor = tensors[value.name].detach().view(value.dtype)
            first = tensor.storage_offset() + value.offset // tensor.itemsize
            return tensor.as_strided((), (), first) if tensor.numel() else tensor
        return int(value) if isinstance(value, Varying) else at(value, tensors[SIZES])

    with numpy.errstate(all="ignore"):  # a GPU overflows in silence
        launch.kernel[(bound(launch.blocks),)](*map(bound, arguments))
