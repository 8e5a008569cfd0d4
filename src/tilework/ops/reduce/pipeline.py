"""How a block reads its share of some rows.

Every place of the tile keeps a total of its own, so the loop has no barrier and no shuffle. The places of a
row are merged once, at the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilework.ops.reduce.axes import offsets_of


class Source(NamedTuple):
    """What is read: x, or the parts of the totals that an earlier launch left."""

    tensors: tuple[Any, ...]
    rows: int
    row_sizes: tuple[int, ...]
    row_strides: tuple[int, ...]
    count: int  # elements in a row
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    index_strides: tuple[int, ...] | None  # None for totals, which have no index
    position_type: tl.constexpr


class Steps(NamedTuple):
    """The device functions of a fused reduction."""

    identity: Any
    step: Any
    fold: Any  # merges along an axis
    finish: Any
    parts: tl.constexpr  # of a total


class Tiling(NamedTuple):
    rows: tl.constexpr
    width: tl.constexpr
    unroll: tl.constexpr
    axis: tl.constexpr  # of the tile, that is reduced. Axis 1 runs along memory, so that reads coalesce.
    splits: int


@triton.jit
def reduce_share(source: Source, rows: tl.tensor, split: tl.tensor, steps: Steps, tiling: Tiling) -> tl.tuple:
    """The totals of `rows` over every `splits`-th stretch of their elements."""
    starts = tl.expand_dims(offsets_of(rows, source.row_sizes, source.row_strides), tiling.axis)
    live_rows = tl.expand_dims(rows < source.rows, tiling.axis)
    across = tl.expand_dims(tl.arange(0, tiling.width), 1 - tiling.axis).to(source.position_type)
    totals = as_tuple(steps.identity(tl.zeros((starts + across).shape, tl.int32)), steps.parts)

    stretch: tl.constexpr = tiling.unroll * tiling.width
    whole = source.count // stretch * stretch
    for first in range(split * stretch, whole, tiling.splits * stretch):
        loaded: tl.tuple = ()
        for tile in tl.static_range(tiling.unroll):
            loaded += (_load(source, starts, across + first + tile * tiling.width, live_rows),)
        for tile in tl.static_range(tiling.unroll):
            totals = as_tuple(steps.step(*(totals + loaded[tile])), steps.parts)

    # A place past the end keeps its total, so no padding value has to survive `map`.
    for first in range(whole + split * tiling.width, source.count, tiling.splits * tiling.width):
        live = across + first < source.count
        stepped = steps.step(*(totals + _load(source, starts, across + first, live_rows & live)))
        totals = _where(live, as_tuple(stepped, steps.parts), totals)
    return steps.fold(totals, tiling.axis)


@triton.jit
def as_tuple(values: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """A traced function returns a lone result bare."""
    if COUNT == 1:
        return (values,)
    else:
        return values


@triton.jit
def _load(source: Source, starts: tl.tensor, positions: tl.tensor, live: tl.tensor) -> tl.tuple:
    offsets = starts + offsets_of(positions, source.sizes, source.strides)
    values: tl.tuple = ()
    for place in tl.static_range(len(source.tensors)):
        values += (tl.load(source.tensors[place] + offsets, live),)
    if source.index_strides is not None:
        values += (offsets_of(positions, source.sizes, source.index_strides),)
    return values


@triton.jit
def _where(condition: tl.tensor, chosen: tl.tuple, otherwise: tl.tuple) -> tl.tuple:
    parts: tl.tuple = ()
    for part in tl.static_range(len(chosen)):
        parts += (tl.where(condition, chosen[part], otherwise[part]),)
    return parts
