"""The named groups in which the GEMM's kernels take their arguments and hand on their state.

Users' pipelines read these fields, so their names stay. In them, "depth" is K.
"""

from typing import Any, NamedTuple

import triton.language as tl

from tilework.runtime.buffer import Buffer
from tilework.tile.table import TileTable

# Tensor cores add fp8 products in about 14 bits, and truncate. Products of one sign then lose 0.2% over 256
# of K, and 20% over 14336. So no sum stays there for longer than this, unless `fast_sums` asks for it.
LONGEST_FP8_SUM = tl.constexpr(256)


class Operand(NamedTuple):
    """A strided tensor [groups, rows, columns], like `tile.Stack`, whose rows may be gathered by route."""

    pointer: Any  # a Buffer on the host
    row_stride: int | None
    column_stride: int | None
    group_stride: int | None
    offset: int | None
    gather: tl.constexpr  # as in Term


class Blocks(NamedTuple):
    """An Operand with one scale for each block of a factor. `depth` is a block's K, or 0 for no scales."""

    pointer: Any = None
    row_stride: int | None = None
    column_stride: int | None = None
    group_stride: int | None = None
    offset: None = None
    gather: tl.constexpr = None
    depth: tl.constexpr = 0
    columns: tl.constexpr = 1
    covers_tile: bool = False  # one scale serves all of a tile's columns, or all of each gated half


class Factors(NamedTuple):
    """What a pipeline multiplies."""

    a: Operand
    b: Operand
    depth: int  # K
    whole_steps: bool  # every step of K is full, so none needs a mask
    a_blocks: Blocks = Blocks()
    b_blocks: Blocks = Blocks()
    b_table: Blocks = Blocks()  # a Decoding's. With `covers_tile`, one entry of a column serves a step
    b_length: int | None = None  # of a packed column, or of each plane. So the compiler knows what divides it
    fast_sums: bool = False
    decode: Any = None  # a format's device function, from b's codes to a's dtype
    codes_in_byte: tl.constexpr = 1
    planes: tl.constexpr = 1
    widened: tl.constexpr = None  # as in Product
    ragged_block: tl.constexpr = 0  # the K of a block of scales, if that is not a whole number of steps
    capability: tl.constexpr = 0  # as in Gpu
    extra_steps: tl.constexpr = 0  # of `Product.extension`


class Extent(NamedTuple):
    """The output to cover with tiles."""

    rows: int
    columns: int
    row_tiles: int  # with a table, the most that it can hold
    table: TileTable | None = None
    routes: Buffer | None = None
    row_groups: Buffer | None = None
    groups: int | None = None  # with `row_groups`: a row that names any other is skipped
    ranges: Any = None  # as in Product. With these, `rows` are those of one group
    pairing: str = "none"
    has_ranges: bool = False  # Triton 3.6 cannot ask whether a tuple that holds None is None


class Fusion(NamedTuple):
    """What an epilogue computes and where it puts the result."""

    out: Operand
    # For each part of the accumulator its scales and then its biases; next, the function's own operands;
    # last, if `adds`, the output itself.
    operands: tuple[Operand, ...] = ()
    kept: tuple[Operand, ...] = ()  # if `keeps`, where to save each part before the function is applied
    operand_count: tl.constexpr = 0  # Triton 3.6 cannot take the length of a tuple that holds None
    scales: tl.constexpr = 0
    biases: tl.constexpr = 0
    function: Any = None
    adds: bool = False
    atomic: bool = False
    column_major: bool = False  # of out
    keeps: bool = False
    fetches_first: bool = False  # the operands are loaded before the pipeline runs
    sink: Any = None  # as in Product
    has_sink: bool = False
    # With `narrowed`, results are rounded to that dtype and then quantised: out takes the codes, and
    # `out_scales` a scale for each row of a slice.
    out_scales: Any = None  # an Operand
    narrowed: tl.constexpr = None


class Tiling(NamedTuple):
    """The Policy's tile sizes, as compile-time constants."""

    rows: tl.constexpr
    columns: tl.constexpr  # of b
    depth: tl.constexpr  # the tile's K: how much one step covers
    width: tl.constexpr  # columns of out
    band: tl.constexpr  # row tiles that are swept across the columns together
    splits: tl.constexpr  # of split-K
    slice_width: tl.constexpr  # columns of out that the CShuffle epilogue stages at once
    accumulator: tl.constexpr


class Tile(NamedTuple):
    """One block's share of the product."""

    group: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor  # where the group ends, which may be beyond the tile
    first_column: tl.tensor  # of out
    split: tl.tensor
    first_step: tl.tensor
    end_step: tl.tensor


class Window(NamedTuple):
    """Indices of part of a tile: rows as [rows, 1], columns as [1, columns]."""

    group: tl.tensor
    rows: tl.tensor
    routes: tl.tensor
    live_rows: tl.tensor
    columns: tl.tensor
    live_columns: tl.tensor
