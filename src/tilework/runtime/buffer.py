"""Tensors without their data. Problems and Plans are made of these, so they can be cached and printed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilework.runtime.counts import at

VECTOR_BYTES = 16  # the widest load or store, and the alignment that it needs


@dataclass(frozen=True)
class Buffer:
    """A view of the call's tensor named `name`, or of workspace if the call has no such tensor."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True  # starts on a multiple of VECTOR_BYTES
    offset: int = 0  # bytes from the start of the tensor

    @classmethod
    def dense(cls, name: str, shape: Sequence[int], dtype: torch.dtype) -> "Buffer":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(name, tuple(shape), strides, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def mT(self) -> "Buffer":
        *batch, rows, columns = range(self.ndim)
        return self.permute(*batch, columns, rows)

    def select(self, index: int, count: int = 1) -> "Buffer":
        """`count` places of the first axis, which stays."""
        step = self.strides[0] * index * self.dtype.itemsize
        aligned, shape = self.aligned and step % VECTOR_BYTES == 0, (count, *self.shape[1:])
        return replace(self, shape=shape, aligned=aligned, offset=self.offset + step)

    def at(self, sizes: Sequence[Any] | None) -> "Buffer":
        """With the numbers of one call in place of a size class's Counts."""
        shape, strides = (tuple(at(each, sizes) for each in side) for side in (self.shape, self.strides))
        return Buffer(self.name, shape, strides, self.dtype, self.aligned, self.offset)

    def permute(self, *axes: int) -> "Buffer":
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def view(self, shape: Sequence[int], strides: Sequence[int]) -> "Buffer":
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def unsqueeze(self, axis: int) -> "Buffer":
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, 0)
        return self.view(shape, strides)

    def expand(self, *shape: int) -> "Buffer":
        """Broadcast as PyTorch does: new and single axes get a stride of zero."""
        kept = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + kept)

    def has_aligned_rows(self) -> bool:
        """Whether the last axis is contiguous and each run of it starts on a vector boundary."""
        *outer, inner = self.strides
        steps = (stride * self.dtype.itemsize for stride in outer)
        return self.aligned and inner == 1 and all(step % VECTOR_BYTES == 0 for step in steps)

    def overlaps_itself(self) -> bool:
        """Whether an axis steps by less than the finer ones reach. No slice or permutation does."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.numel > 0
            reach += (size - 1) * stride
        return False

    def __str__(self) -> str:
        return f"{self.name} {dtype_name(self.dtype)}{list(self.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
