"""What becomes of the accumulator. Any of these follows any pipeline."""

import triton
import triton.language as tl

from tilework.ops.gemm.arguments import Extent, Fusion, Tile, Tiling
from tilework.ops.gemm.fusion import fetch, finish, store, unpair
from tilework.ops.gemm.partitioner import move_window, open_window
from tilework.tile.window import addresses_in, column_slices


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
    """Store the whole tile at once, by whatever way the compiler finds."""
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

    Matrix instructions leave a lane with scattered pairs of columns. Staging gives it 16 consecutive bytes,
    or hands the slice to the copy engine, and slicing keeps the stage and the operands' registers small.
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
def slices_of_parts(parts: tl.tuple, tiling: Tiling) -> tuple[tuple[tl.tensor, ...], ...]:
    """For each slice, left to right, its share of every part."""
    first = column_slices(parts[0], tiling.slice_width)
    last = column_slices(parts[len(parts) - 1], tiling.slice_width)
    slices: tl.tuple = ()
    for place in tl.static_range(len(first)):
        slices += ((first[place],) if len(parts) == 1 else (first[place], last[place]),)
    return slices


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


EPILOGUES = {"direct": direct_epilogue, "cshuffle": cshuffle_epilogue}
