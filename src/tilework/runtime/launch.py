"""One launch of a kernel: its grid and its arguments, with Buffers standing in for tensors.

Arguments may be NamedTuples, nested freely. These are compile-time constants: None, bools, strings, device
functions, and whatever a parameter or field annotated `tl.constexpr` holds. The compiler is also told which
integers are 1 or a multiple of a vector's length, unless they are `Varying`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilework.runtime.buffer import Buffer
from tilework.runtime.counts import Count


class Varying(int):
    """An integer that follows the token count. The compiler learns nothing of it, so never recompiles."""

    def __new__(cls, value: Any = 0) -> Any:
        if isinstance(value, Count):
            return VaryingCount(value.size_class, value.value, value.place)
        return super().__new__(cls, value)


class VaryingCount(Count):
    """What `Varying` makes of a Count."""


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor: it moves `block`-shaped boxes of `buffer`. Triton 3.6 takes none inside a tuple."""

    buffer: Buffer
    block: tuple[int, ...]
    layout: Any = None  # of a box in shared memory, which Gluon kernels choose themselves


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Any
    blocks: int
    arguments: Mapping[str, Any]
    warps: int = 4
    stages: int = 1
    # May start before the previous kernel ends. The kernel is told by its parameter OVERLAP, which it must
    # pass to `await_previous_kernel`.
    overlap: bool = False
    # What a printed Plan says of this launch, beyond its sizes.
    notes: Mapping[str, str] = field(default_factory=dict)
    registers: int | None = None  # the most that a thread starts with, so that several blocks fit an SM
    contracts: bool = True  # the compiler may join a multiply and an add into an FMA, which rounds once

    def __post_init__(self) -> None:
        if self.overlap and "OVERLAP" not in self.kernel.arg_names:
            raise ValueError(
                f"overlap is True, but the kernel of {self.name} would not wait for its inputs; give it a "
                "parameter OVERLAP, and call await_previous_kernel(OVERLAP) first."
            )
        if "OVERLAP" in self.arguments:
            raise ValueError("arguments holds OVERLAP, which `overlap` fills; give yours another name.")
        for name in self.kernel.arg_names:
            if name not in self.arguments and name != "OVERLAP":
                raise ValueError(
                    f"arguments lacks {name}; pass every parameter of the kernel of {self.name}."
                )

    def buffers(self) -> list[Buffer]:
        return buffers_in(tuple(self.arguments.values()))


def buffers_in(value: object) -> list[Buffer]:
    if isinstance(value, tuple):
        return [buffer for part in value for buffer in buffers_in(part)]
    if isinstance(value, TensorMap):
        return [value.buffer]
    return [value] if isinstance(value, Buffer) else []
