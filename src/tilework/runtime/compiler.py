"""Compile a Launch for a GPU, which need not be present.

Triton's own dispatcher inspects every argument on every call. A Plan already knows them, so it is
specialised here once, and its calls go straight to the compiled kernel.
"""

from collections.abc import Iterable
from typing import Any

import torch
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilework.runtime import private
from tilework.runtime.buffer import VECTOR_BYTES, Buffer
from tilework.runtime.counts import Count
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, TensorMap, Varying, VaryingCount

Path = tuple[int, ...]

_MOST_KERNELS = 4096  # a model needs a few dozen; one that was dropped comes back from Triton's cache on disk
_KERNELS: dict[tuple[Any, ...], Any] = {}


def compile_launch(launch: Launch, gpu: Gpu, device: torch.device | None = None) -> Any:
    """Return Triton's CompiledKernel. One is loaded onto a single device, so each device gets its own."""
    key = (*kernel_key(launch, gpu), device)
    if (kernel := _KERNELS.get(key)) is None:
        signature = _Signature(launch)
        options = {
            "num_warps": launch.warps,
            "num_stages": launch.stages,
            "enable_fp_fusion": launch.contracts,
        }
        if launch.overlap:
            options["launch_pdl"] = True
        if launch.registers:
            options["maxnreg"] = launch.registers
        described = signature.types, signature.constants, signature.hints
        kernel = private.compile_kernel(launch.kernel, *described, _target(gpu), options)
        kernel = _KERNELS.setdefault(key, kernel)
        for oldest in list(_KERNELS)[:-_MOST_KERNELS]:  # without a lock, which a fork could leave held
            _KERNELS.pop(oldest, None)
    if kernel.metadata.shared > gpu.shared_bytes:
        raise ValueError(
            f"policy needs {kernel.metadata.shared} bytes of shared memory for {launch.name}, and {gpu.name} "
            f"has {gpu.shared_bytes}; use smaller tiles or fewer stages."
        )
    return kernel


def kernel_key(launch: Launch, gpu: Gpu) -> tuple[Any, ...]:
    """Launches with equal keys run the same compiled kernel."""
    block = launch.warps, launch.stages, launch.registers, launch.contracts
    return launch.kernel, _Signature(launch).key(), *block, launch.overlap, gpu.arch


def compiled_kernel_count() -> int:
    return len(_KERNELS)


def make_descriptor(tensor_map: TensorMap, tensor: Any, sizes: Any = None) -> Any:
    view = tensor_map.buffer.at(sizes)
    box = (tensor, list(view.shape), list(view.strides), list(tensor_map.block))
    return TensorDescriptor(*box) if tensor_map.layout is None else GluonDescriptor(*box, tensor_map.layout)


def ordered_arguments(launch: Launch) -> list[Any]:
    """The kernel's arguments by position, each constant wrapped in `tl.constexpr`."""
    annotations, values = launch.kernel.fn.__annotations__, {**launch.arguments, "OVERLAP": launch.overlap}
    return [_marked(values[name], annotations.get(name)) for name in launch.kernel.arg_names]


def like(group: tuple[Any, ...], parts: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `parts` with the field names of `group`, if it has any."""
    return type(group)(*parts) if hasattr(group, "_fields") else tuple(parts)


def _marked(value: Any, annotation: object) -> Any:
    is_marked = "constexpr" in str(annotation)  # under `from __future__ import annotations`, it is only text
    if is_marked or value is None or isinstance(value, bool | str) or callable(value):
        return tl.constexpr(int(value) if isinstance(value, Count) else value)
    if isinstance(value, tuple):
        annotations = getattr(type(value), "__annotations__", {})
        names = getattr(value, "_fields", [None] * len(value))
        parts = [_marked(part, annotations.get(name)) for name, part in zip(names, value, strict=True)]
        return like(value, parts)
    return value


class _Signature:
    """What the compiler is told of each argument, keyed by its path through the tuples."""

    def __init__(self, launch: Launch) -> None:
        self.constants: dict[Path, Any] = {}
        self.hints: dict[Path, list[list[Any]]] = {}
        arguments = zip(launch.kernel.arg_names, ordered_arguments(launch), strict=True)
        self.types = {name: self._type(value, (place,)) for place, (name, value) in enumerate(arguments)}

    def key(self) -> tuple[Any, ...]:
        hints = tuple((path, hint[0][1]) for path, hint in self.hints.items())
        # 2 equals 2.0, and 0.0 equals -0.0, but they compile differently.
        spelled = [repr(each) for each in self.constants.values() if isinstance(each, int | float | tuple)]
        return tuple(self.types.values()), tuple(self.constants.items()), tuple(spelled), hints

    def _type(self, value: Any, path: Path) -> Any:
        if isinstance(value, tuple):
            types = [self._type(part, (*path, place)) for place, part in enumerate(value)]
            _check_nesting(value, types)
            return like(value, types)
        if isinstance(value, tl.constexpr) or (type(value) in (int, Count) and value == 1):
            self.constants[path] = getattr(value, "value", value)
            return "constexpr"
        if isinstance(value, Buffer):
            if value.aligned:
                self._divisible(path, VECTOR_BYTES)
            return private.mangle_type(private.MockTensor(value.dtype))
        if isinstance(value, TensorMap):
            return private.mangle_type(make_descriptor(value, private.MockTensor(value.buffer.dtype)))
        if isinstance(value, float):
            return "fp32"
        if not isinstance(value, Varying | VaryingCount) and value % 8 == 0:
            # Eight 16-bit elements fill a vector, and sixteen 8-bit ones.
            self._divisible(path, 16 if value % 16 == 0 else 8)
        return "i32" if abs(value) < 2**31 else "i64"

    def _divisible(self, path: Path, divisor: int) -> None:
        self.hints[path] = [["tt.divisibility", divisor]]


def _check_nesting(group: tuple[Any, ...], types: list[Any]) -> None:
    """Refuse a nested tuple whose constants Triton 3.6 would turn into None.

    Two orders are safe: a constant after the last inner tuple, or no constants and the inner tuples last.
    """
    inner = [place for place, kind in enumerate(types) if isinstance(kind, tuple)]
    if not inner or "constexpr" in types[inner[-1] :]:
        return
    if "constexpr" in types or len(inner) < len(types) - inner[0]:
        raise TypeError(f"{type(group).__name__} holds another group, so its last field must be a constant.")


def _target(gpu: Gpu) -> Any:
    if gpu.capability:
        return private.GPUTarget("cuda", gpu.capability, gpu.lanes)
    return private.GPUTarget("hip", gpu.arch, gpu.lanes)
