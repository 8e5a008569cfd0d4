"""Adapters' factors as the products take them: dense, and in the dtype of x.

PEFT's are float32, and in its b, neighbouring elements belong to different experts. Each pass converts them
into its workspace, so no copy is kept between the passes.
"""

from collections.abc import Iterator
from dataclasses import replace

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
    for lora in filter(None, (experts.gate_up.lora, experts.down.lora) if experts else ()):
        for factor in (lora.a, lora.b):
            if (out := _converted(factor, dtype)) is not factor:
                count, rows, columns = factor.shape
                arguments = {"factor": Stack(factor, *factor.strides), "out": out, "count": count}
                arguments |= {"SIZE": rows * columns, "COLUMNS": columns}
                blocks = ceil_div(count, _EXPERTS.value) * ceil_div(rows * columns, _ELEMENTS.value)
                yield Launch(f"convert {factor.name}", convert_kernel, blocks, arguments)


@triton.jit
def convert_kernel(
    factor: Stack, out: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    across = tl.cdiv(SIZE, _ELEMENTS)
    experts = tl.program_id(0) // across * _EXPERTS + tl.arange(0, _EXPERTS)[:, None]
    places = tl.program_id(0) % across * _ELEMENTS + tl.arange(0, _ELEMENTS)[None, :]
    live = (experts < count) & (places < SIZE)
    values = tl.load(addresses_in(factor, experts, places // COLUMNS, places % COLUMNS), live)
    tl.store(out + experts.to(tl.int64) * SIZE + places, values.to(tl.float32), live)
