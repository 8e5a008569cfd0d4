"""Adapters' factors as the products take them: dense, and in the dtype of x.

PEFT's are float32, and in its b, neighbouring elements belong to different experts. Each pass converts them
into its workspace, so no copy is kept between the passes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilework.moe.low_rank import Adapter
from tilework.moe.weights import ExpertWeights
from tilework.runtime.buffer import Buffer
from tilework.runtime.launch import Launch
from tilework.runtime.sizes import ceil_div
from tilework.tile.window import Stack, addresses_in

# Of a tile. Both cover whole sectors, whichever is contiguous.
_EXPERTS, _ELEMENTS = tl.constexpr(16), tl.constexpr(128)


def converted(lora: Adapter, dtype: torch.dtype) -> Adapter:
    return lora._replace(a=_converted(lora.a, dtype), b=_converted(lora.b, dtype))


def _converted(factor: Buffer, dtype: torch.dtype) -> Buffer:
    dense = Buffer.dense(factor.name, factor.shape, dtype)
    return factor if factor == dense else replace(dense, name=f"converted {factor.name}")


def converting_launches(experts: ExpertWeights | None, dtype: torch.dtype) -> Iterator[Launch]:
    adapters = filter(None, (experts.gate_up.lora, experts.down.lora) if experts else ())
    pairs = [(factor, _converted(factor, dtype)) for lora in adapters for factor in (lora.a, lora.b)]
    return copying_launches("convert the factors", [pair for pair in pairs if pair[0] is not pair[1]])


class Copy(NamedTuple):
    source: Stack
    target: Stack
    experts: int
    first_block: int
    rows: tl.constexpr
    columns: tl.constexpr


def copying_launches(name: str, pairs: Sequence[tuple[Buffer, Buffer]]) -> Iterator[Launch]:
    """One launch for all pairs of a source and a target, since each is too small to fill the GPU for long."""
    copies, blocks = [], 0
    for pair in pairs:
        experts, rows, columns = pair[0].shape
        source, target = (Stack(each, *each.strides) for each in pair)
        copies.append(Copy(source, target, experts, blocks, rows, columns))
        blocks += ceil_div(experts, _EXPERTS.value) * ceil_div(rows * columns, _ELEMENTS.value)
    if copies:
        yield Launch(name, copy_kernel, blocks, {"copies": tuple(copies)})


@triton.jit
def copy_kernel(copies: tl.tuple) -> None:
    for place in tl.static_range(len(copies)):
        _copy_tile(copies[place])


@triton.jit
def _copy_tile(copy: Copy) -> None:
    SIZE: tl.constexpr = copy.rows * copy.columns
    block, across = tl.program_id(0) - copy.first_block, tl.cdiv(SIZE, _ELEMENTS)
    if block >= 0 and block < tl.cdiv(copy.experts, _EXPERTS) * across:
        experts = block // across * _EXPERTS + tl.arange(0, _EXPERTS)[:, None]
        places = block % across * _ELEMENTS + tl.arange(0, _ELEMENTS)[None, :]
        rows, columns = places // copy.columns, places % copy.columns
        live = (experts < copy.experts) & (places < SIZE)
        values = tl.load(addresses_in(copy.source, experts, rows, columns), live)
        tl.store(addresses_in(copy.target, experts, rows, columns), values.to(tl.float32), live)
