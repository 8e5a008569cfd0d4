"""How a block reads its spans: once, or twice if they are too long for its registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.ops.quant.epilogue import Target, scale_of, store_codes
from tilework.ops.quant.partitioner import Rows
from tilework.tile.bits import magnitude_bits
from tilework.tile.window import Matrix, addresses


class Source(NamedTuple):
    x: Matrix
    smooth: Matrix
    spans: int
    columns: int
    groups: tl.constexpr  # spans in a row
    span: tl.constexpr
    smooths: bool


class Tiling(NamedTuple):
    spans: tl.constexpr
    columns: tl.constexpr


@triton.jit
def one_pass(source: Source, target: Target, rows: Rows, group: tl.tensor, tiling: Tiling) -> tl.tensor:
    """The spans stay in registers. Returns their scales."""
    columns, live = _columns(source, group, 0, tiling)
    values = _load(source, rows, columns, live)
    scale = scale_of(_peak(magnitude_bits(values)), target)
    store_codes(target, rows, columns, live, values, scale)
    return scale


@triton.jit
def two_pass(source: Source, target: Target, rows: Rows, group: tl.tensor, tiling: Tiling) -> tl.tensor:
    """The second pass goes backwards, to start with what is still in cache."""
    chunks: tl.constexpr = (source.span + tiling.columns - 1) // tiling.columns
    largest = tl.zeros((tiling.spans, tiling.columns), tl.int32)
    for chunk in range(chunks):
        columns, live = _columns(source, group, chunk * tiling.columns, tiling)
        largest = tl.maximum(largest, magnitude_bits(_load(source, rows, columns, live)))
    scale = scale_of(_peak(largest), target)
    for chunk in range(chunks):
        columns, live = _columns(source, group, (chunks - 1 - chunk) * tiling.columns, tiling)
        store_codes(target, rows, columns, live, _load(source, rows, columns, live), scale)
    return scale


@triton.jit
def _columns(source: Source, group: tl.tensor, first: tl.tensor, tiling: Tiling) -> tuple[tl.tensor, ...]:
    in_span = first + tl.arange(0, tiling.columns)[None, :]
    columns = in_span if source.groups == 1 else group * source.span + in_span
    return columns, (in_span < source.span) & (columns < source.columns)


@triton.jit
def _load(source: Source, rows: Rows, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    values = tl.load(addresses(source.x, rows.token, columns), rows.reads & live, other=0.0).to(tl.float32)
    if source.smooths:
        if source.smooth.row_stride is not None:
            live &= rows.reads
        values *= tl.load(addresses(source.smooth, rows.expert, columns), live, other=0.0).to(tl.float32)
    return values


@triton.jit
def _peak(magnitudes: tl.tensor) -> tl.tensor:
    return tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)


PIPELINES = {"warp_per_row": one_pass, "block_per_row": one_pass, "two_pass": two_pass}
