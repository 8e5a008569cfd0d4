"""The portable epilogues, which finish and store the accumulator. Each works with any pipeline."""

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Extent, Fusion, Tile, Tiling
from tilework.ops.gemm.common.fusion import arguments_of, fetch, finish, slices_of_parts, store, unpair
from tilework.ops.gemm.common.partitioner import move_window, open_window
from tilework.tile.window import addresses_in


@triton.jit
def direct_epilogue(
    accumulator: tl.tensor,
    fetched: tl.tuple,
    fusion: Fusion,
    extent: Extent,
    tile: Tile,
    out_map: None,
    tiling: Tiling,
) -> None:
    """Store the whole tile at once, and leave any change of layout to the compiler."""
    window = open_window(extent, tile, tl.arange(0, tiling.rows), tl.arange(0, tiling.width))
    values = fetched if fusion.fetches_first else fetch(fusion, window)
    store(fusion, window, finish(fusion, window, unpair(accumulator, extent), values))


@triton.jit
def cshuffle_epilogue(
    accumulator: tl.tensor,
    fetched: None,
    fusion: Fusion,
    extent: Extent,
    tile: Tile,
    out_map: tl.tensor_descriptor,
    tiling: Tiling,
) -> None:
    """Take the tile through shared memory a slice at a time, and store each in the output's own order.

    An MMA leaves each thread with scattered pairs of columns. Staging gives it 16 consecutive bytes, or
    hands the slice to a TMA store. Slicing keeps the staging buffer and the operands' registers small.
    """
    slices = slices_of_parts(unpair(accumulator, extent), tiling)
    first = open_window(extent, tile, tl.arange(0, tiling.rows), tl.arange(0, tiling.slice_width))
    for place in tl.static_range(len(slices)):
        window = move_window(first, extent, place * tiling.slice_width)
        result = finish(fusion, window, slices[place], fetch(fusion, window))
        column = tile.first_column + place * tiling.slice_width
        if out_map is None:
            store(fusion, window, result)
        elif fusion.column_major:
            out_map.store([column, tile.first_row], result.T)
        else:
            out_map.store([tile.first_row, column], result)


@triton.jit
def sink_epilogue(
    accumulator: tl.tensor,
    fetched: tl.tuple,
    fusion: Fusion,
    extent: Extent,
    tile: Tile,
    out_map: None,
    tiling: Tiling,
) -> None:
    """Hand each slice to a function that stores its own results."""
    slices = slices_of_parts((accumulator,), tiling)
    first = open_window(extent, tile, tl.arange(0, tiling.rows), tl.arange(0, tiling.slice_width))
    for place in tl.static_range(len(slices)):
        window = move_window(first, extent, place * tiling.slice_width)
        fusion.function(fusion.sink, window, arguments_of(fusion, slices[place], fetch(fusion, window)))


@triton.jit
def partial_epilogue(
    accumulator: tl.tensor,
    fetched: None,
    fusion: Fusion,
    extent: Extent,
    tile: Tile,
    out_map: None,
    tiling: Tiling,
) -> None:
    """The first launch of split-K: keep the accumulator as it is, for `merge_pipeline`."""
    rows = tile.first_row + tl.arange(0, tiling.rows)[:, None]
    columns = tile.first_column // tiling.width * tiling.columns + tl.arange(0, tiling.columns)[None, :]
    tl.store(addresses_in(fusion.out, tile.split, rows, columns), accumulator, rows < tile.end_row)
