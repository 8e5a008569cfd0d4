"""What a call will launch."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from tilework.runtime.buffer import Buffer
from tilework.runtime.compiler import compile_launch
from tilework.runtime.gpu import INTERPRETED, Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.loader import Runner, load
from tilework.runtime.policy import Policy
from tilework.runtime.stores import describe_stores


class Plan:
    """The launches of one call, in order, and the workspace that they share. Print it to see them."""

    def __init__(
        self, operator: str, gpu: Gpu, policy: Policy, launches: Iterable[Launch], given: Collection[str]
    ) -> None:
        self.operator, self.gpu, self.policy = operator, gpu, policy
        self.launches = tuple(launch for launch in launches if launch.blocks > 0)
        workspace: dict[str, Buffer] = {}
        for launch in self.launches:
            for buffer in launch.buffers():
                if buffer.dtype == torch.float8_e4m3fn and 0 < gpu.capability < 89:
                    raise TypeError(f"{buffer.name} is float8_e4m3fn, which {gpu.name} lacks; use int8.")
                if buffer.name not in given:
                    workspace[buffer.name] = max(workspace.get(buffer.name, buffer), buffer, key=_extent)
        self.workspace = tuple(workspace.values())
        self._allocations = [(buffer.name, _extent(buffer), buffer.dtype) for buffer in self.workspace]
        self._runners: dict[torch.device, list[Runner]] = {}

    @property
    def workspace_bytes(self) -> int:
        """The memory that a call takes beyond its inputs and outputs."""
        return sum(size * dtype.itemsize for _, size, dtype in self._allocations)

    def compile(self) -> list[Any]:
        """Triton's compiled kernel for each launch. This needs no GPU."""
        return [compile_launch(launch, self.gpu) for launch in self.launches]

    def run(self, tensors: dict[str, torch.Tensor], device: torch.device) -> None:
        if device not in self._runners:
            self._runners[device] = [load(launch, self.gpu, device) for launch in self.launches]
        # Workspace is taken anew for each call, so streams, threads and CUDA graphs never share any.
        for name, size, dtype in self._allocations:
            tensors[name] = torch.empty(size, dtype=dtype, device=device)
        for runner in self._runners[device]:
            runner(tensors)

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


def _extent(buffer: Buffer) -> int:
    """How many elements a view reaches."""
    if buffer.numel == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
