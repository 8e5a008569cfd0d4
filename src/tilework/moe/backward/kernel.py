"""The device code that only the backward pass needs: two epilogues, and the routing weights' last sum."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Window
from tilework.ops.sorting.epilogue import CompactLayout, Ranked, write_compact
from tilework.ops.sorting.pipeline import Routes
from tilework.runtime.buffer import Buffer
from tilework.tile.window import Matrix, addresses


class LayoutWithEnds(NamedTuple):
    ends: Buffer  # of each expert's sorted rows
    compact: CompactLayout


@triton.jit
def write_with_ends(layout: LayoutWithEnds, routes: Routes, chunk: Ranked, totals: tl.tensor) -> None:
    write_compact(layout.compact, routes, chunk, totals)
    experts, ends = tl.arange(0, routes.bins), tl.cumsum(totals)
    if tl.program_id(0) == 0:
        tl.store(layout.ends + experts, ends, experts < routes.experts)


class Sink(NamedTuple):
    """What `through_activation` computes, by sorted row. One that is None is not wanted."""

    projected: Any  # the gradient of gate_up's result, paired as its weights are
    activations: Any  # recomputed, and multiplied by the routing weight
    dots: Any  # [slices, rows]: each slice's share of the routing weight's gradient
    rows: int
    width: int
    pairing: str
    activation: Any
    derivative: Any


@triton.jit
def through_activation(sink: Sink, window: Window, arguments: tl.tuple) -> None:
    """The epilogue of down's dgrad. `arguments` are its sums, the routing weight and the activation's own.

    The weight's gradient is dot(down @ activations, dy), which equals dot(activations, down.T @ dy). This
    uses the second form, so the forward pass need not save the experts' outputs.
    """
    sums, weights = arguments[0], arguments[1]
    parts = (arguments[2],) if sink.pairing == "none" else (arguments[2], arguments[3])
    live, rows = window.live_rows & window.live_columns, window.rows.to(tl.int64)
    activations = sink.activation(*parts).to(tl.float32)
    if sink.activations is not None:
        tl.store(sink.activations + rows * sink.width + window.columns, activations * weights, live)
    if sink.dots is not None:
        # As vectors: a tile of one column is stored once for each register of the layout's row.
        first, own = tl.min(window.columns), tl.max(tl.where(window.live_rows, window.rows, -1), 1)
        targets = sink.dots + (first // sums.shape[1]).to(tl.int64) * sink.rows + own
        exists = tl.where(first < sink.width, own, -1) >= 0
        tl.store(targets, tl.sum(tl.where(live, activations * sums, 0.0), 1), exists)
    if sink.projected is not None:
        gradients = sink.derivative(*(parts + (sums * weights,)))  # noqa: RUF005
        _store_paired(sink, rows, window.columns, gradients, live)


@triton.jit
def _store_paired(
    sink: Sink, rows: tl.tensor, columns: tl.tensor, gradients: tl.tuple, live: tl.tensor
) -> None:
    DTYPE: tl.constexpr = sink.projected.dtype.element_ty
    if sink.pairing == "none":
        tl.store(sink.projected + rows * sink.width + columns, gradients, live)
    elif sink.pairing == "interleaved" and DTYPE.primitive_bitwidth == 16:
        # A pair leaves as one word, so that the stores are vectors in any layout.
        gate = gradients[0].to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32)
        up = gradients[1].to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32)
        words = sink.projected.to(tl.pointer_type(tl.uint32))
        tl.store(words + rows * sink.width + columns, gate | up << 16, live)
    else:
        for part in tl.static_range(2):
            places = columns + part * sink.width if sink.pairing == "halves" else 2 * columns + part
            tl.store(sink.projected + rows * (2 * sink.width) + places, gradients[part], live)


@triton.jit
def route_weights_kernel(
    dots: tl.tensor,
    slices: tl.tensor,
    sorted_rows: tl.tensor,
    ids: Matrix,
    through_bias: Matrix,
    out: tl.tensor,
    routes: tl.tensor,
    K: tl.constexpr,
    ROUTES: tl.constexpr,
) -> None:
    """Add each route's slices in order, and `through_bias[token, expert]`. A skipped route gets zero."""
    numbers = tl.program_id(0) * ROUTES + tl.arange(0, ROUTES)
    rows = tl.load(sorted_rows + numbers, numbers < routes, other=-1)
    total = tl.zeros((ROUTES,), tl.float32)
    for place in tl.range(slices, loop_unroll_factor=8):
        total += tl.load(dots + tl.cast(place, tl.int64) * routes + rows, rows >= 0, other=0.0)
    if through_bias is not None:
        experts = tl.load(addresses(ids, numbers // K, numbers % K), rows >= 0, other=0)
        total += tl.load(addresses(through_bias, numbers // K, experts), rows >= 0, other=0.0)
    tl.store(out + numbers, total, numbers < routes)
