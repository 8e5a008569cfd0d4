"""What a call will launch."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from tilework.runtime import private
from tilework.runtime.buffer import Buffer, dtype_name
from tilework.runtime.compiler import compile_launch
from tilework.runtime.counts import at
from tilework.runtime.gpu import INTERPRETED, Gpu, current_stream
from tilework.runtime.launch import Launch
from tilework.runtime.loader import SIZES, Runner, load
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import ceil_div
from tilework.runtime.stores import describe_stores

_LINE = 128  # bytes of a cache line, on which each buffer of the workspace starts
# A CUDA graph may outlive every cache, and Triton unloads a kernel that nothing refers to.
_CAPTURED: set[Runner] = set()
# Whatever caches Plans. Each has a method `forget_plans`, for when a part that they name is replaced.
PLAN_CACHES: weakref.WeakSet[Any] = weakref.WeakSet()


class _Thread(threading.local):
    device_index: int | None = None  # of its last launch


_THREAD = _Thread()


class Plan:
    """The launches of one call, in order, and the workspace that they share. Print it to see them."""

    def __init__(
        self,
        operator: str,
        gpu: Gpu,
        policy: Policy,
        launches: Iterable[Launch],
        given: Collection[str],
        remake: Callable[[str], "Plan"],  # plans the same call again, given a Policy's JSON
    ) -> None:
        self.operator, self.gpu, self.policy, self._remake = operator, gpu, policy, remake
        self.launches = tuple(launch for launch in launches if launch.blocks > 0)
        workspace: dict[str, Buffer] = {}
        used = [buffer for launch in self.launches for buffer in launch.buffers()]
        for buffer in sorted(used, key=lambda each: (each.name not in given, each.name.startswith("out["))):
            _check_format(buffer, gpu)  # the caller's own tensors first, since the error names one
        for buffer in used:
            if buffer.name not in given:
                workspace[buffer.name] = max(workspace.get(buffer.name, buffer), buffer, key=_extent)
        self.workspace = tuple(workspace.values())
        self._given = [name for name in given if any(name == each.name for each in used)]
        # The memory that a call takes beyond its inputs and outputs.
        self.workspace_bytes = 0
        self._offsets: dict[str, int] = {}
        for buffer in self.workspace:
            self._offsets[buffer.name] = self.workspace_bytes
            self.workspace_bytes += ceil_div(_extent(buffer) * buffer.dtype.itemsize, _LINE) * _LINE
        self._runners: dict[torch.device, list[Runner]] = {}
        self._sizes: Sequence[Any] | None = None

    def at(self, sizes: Sequence[Any], remake: Callable[[str], "Plan"]) -> Self:
        """A size class's Plan, ready to run one token count. Both share their launches and loaded kernels."""
        plan = self.__copy__()
        plan._sizes, plan._remake, plan.workspace_bytes = sizes, remake, at(self.workspace_bytes, sizes)
        plan._offsets = {name: at(offset, sizes) for name, offset in self._offsets.items()}
        return plan

    def compile(self) -> list[Any]:
        """Triton's compiled kernel for each launch. This needs no GPU."""
        return [compile_launch(launch, self.gpu) for launch in self.launches]

    def run(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self.run_at(self.places_of(tensors), device)

    def places_of(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        return dict(tensors) if INTERPRETED else {name: tensors[name].data_ptr() for name in self._given}

    def run_at(self, places: dict[str, Any], device: torch.device) -> None:
        runners, _workspace = self.stage(places, device)
        stream = current_stream(device)
        # The default stream never captures. But this query also binds a new thread's CUDA context, which
        # encoding a TMA descriptor needs.
        if stream or _THREAD.device_index != device.index:
            _THREAD.device_index = device.index
            if device.index is not None and private.is_capturing():
                _CAPTURED.update(runners)
        for runner in runners:
            runner(places, stream)

    def load(self, device: torch.device) -> list[Runner]:
        if device not in self._runners:
            self._runners[device] = [load(launch, self.gpu, device) for launch in self.launches]
        return self._runners[device]

    def stage(self, places: dict[str, Any], device: torch.device) -> tuple[list[Runner], torch.Tensor | None]:
        """Add the workspace to `places`. Return each launch's runner, and the workspace to hold meanwhile."""
        runners = self._runners.get(device) or self.load(device)
        places[SIZES] = self._sizes
        if not self.workspace:
            return runners, None
        # Taken anew for each call, so streams, threads and CUDA graphs never share any.
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        if INTERPRETED:
            for buffer in self.workspace:
                places[buffer.name] = workspace[self._offsets[buffer.name] :].view(buffer.dtype)
        else:
            start = workspace.data_ptr()
            for name, offset in self._offsets.items():
                places[name] = start + offset
        return runners, workspace

    def __reduce__(self) -> tuple[Any, ...]:
        """Kernels cannot be pickled, so the call is, and it is planned again with the same Policy."""
        return self._remake, (self.policy.text,)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()  # its parts never change

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.operator} on {self.gpu.name} ({self.gpu.arch})"
        yield f"policy: {self.policy!r}"
        for number, launch in enumerate(self.launches, 1):
            yield f"{number}. {launch.name}"
            facts = {**launch.notes, "grid": f"{launch.blocks} blocks"}
            if not INTERPRETED:
                kernel = compile_launch(launch, self.gpu)
                compiled = kernel.metadata
                facts["stores"] = describe_stores(kernel)
                facts["block"] = f"{compiled.num_warps * self.gpu.lanes} threads"
                facts["shared memory"] = f"{compiled.shared:,} bytes"
            yield from (f"   {name + ':':<15}{fact}" for name, fact in facts.items())
        yield f"workspace: {self.workspace_bytes:,} bytes"
        yield from (f"   {buffer}" for buffer in self.workspace)


def _check_format(buffer: Buffer, gpu: Gpu) -> None:
    is_foreign = buffer.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) and buffer.dtype != gpu.fp8
    if is_foreign or (buffer.dtype == torch.float8_e5m2 and gpu.fp8 != torch.float8_e4m3fn):
        other = f"{dtype_name(gpu.fp8)} or " if gpu.fp8 else ""
        name = "The result" if buffer.name.startswith("out[") else buffer.name
        raise TypeError(f"{name} is {dtype_name(buffer.dtype)}, which {gpu.name} lacks; use {other}int8.")


def _extent(buffer: Buffer) -> int:
    """How many elements a view reaches."""
    if buffer.numel == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
