"""How a block reads its spans: once, or twice if they do not fit in registers.

A span is the columns that share a scale: a whole row, or one group of a row.
"""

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
    spans: int  # in the whole launch
    columns: int
    groups: tl.constexpr  # spans in a row
    span: tl.constexpr  # columns in a span
    smooths: bool


class Tiling(NamedTuple):
    spans: tl.constexpr
    columns: tl.constexpr


@triton.jit
def one_pass(source: Source, target: Target, rows: Rows, group: tl.tensor, tiling: Tiling) -> tl.tensor:
    """Load the spans into registers once, store their codes, and return their scales."""
    columns, live = _columns(source, group, 0, tiling)
    values = _load(source, rows, columns, live)
    scale = scale_of(magnitude_bits(values), target.codes.pointer.dtype.element_ty)
    store_codes(target, rows, columns, live, values, scale)
    return scale


@triton.jit
def two_pass(source: Source, target: Target, rows: Rows, group: tl.tensor, tiling: Tiling) -> tl.tensor:
    """Find the absmax, then read again to quantise. The second pass runs backwards, to hit in L2 first."""
    chunks: tl.constexpr = (source.span + tiling.columns - 1) // tiling.columns
    largest = tl.zeros((tiling.spans, tiling.columns), tl.int32)
    for chunk in range(chunks):
        columns, live = _columns(source, group, chunk * tiling.columns, tiling)
        largest = tl.maximum(largest, magnitude_bits(_load(source, rows, columns, live)))
    scale = scale_of(largest, target.codes.pointer.dtype.element_ty)
    for chunk in range(chunks):
        columns, live = _columns(source, group, (chunks - 1 - chunk) * tiling.columns, tiling)
        store_codes(target, rows, columns, live, _load(source, rows, columns, live), scale)
    return scale


@triton.jit
def _columns(source: Source, group: tl.tensor, first: tl.tensor, tiling: Tiling) -> tuple[tl.tensor, ...]:
    """The tile's column indices, from offset `first` in its span, and their mask."""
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


PIPELINES = {"warp_per_row": one_pass, "block_per_row": one_pass, "two_pass": two_pass}
