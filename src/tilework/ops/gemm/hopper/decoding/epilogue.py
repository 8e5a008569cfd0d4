"""The epilogues for accumulators that are transposed, [columns of b, rows of a]."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilework.ops.gemm.common.arguments import Extent, Fusion, Tile, Window
from tilework.ops.gemm.common.fusion import finish, load_operand, store
from tilework.ops.gemm.common.partitioner import locate, move_window, open_window
from tilework.ops.gemm.hopper.decoding.arguments import PAIRED, UNIT
from tilework.ops.gemm.hopper.epilogue import finish_and_shuffle_kept, prefetch

_ROW_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [4, 1], [0, 1]))


@gluon.jit
def _parts_of(accumulator: tl.tensor, extent: Extent) -> tl.tuple:
    """Its gate and up, or just itself, as [rows, columns]. No value leaves its register."""
    rows: gl.constexpr = accumulator.shape[1]
    if extent.pairing == "none":
        return (accumulator.permute(1, 0),)
    else:
        pairs = accumulator.reshape(UNIT // (2 * PAIRED), 2, PAIRED, rows).permute(3, 0, 2, 1)
        return pairs.reshape(rows, UNIT // 2, 2).split()


@gluon.jit
def _window(part: tl.tensor, extent: Extent, tile: Tile, PLACE: gl.constexpr, LAYOUT: gl.constexpr) -> Window:
    rows = gl.arange(0, part.shape[0], gl.SliceLayout(1, LAYOUT))
    window = open_window(extent, tile, rows, gl.arange(0, part.shape[1], gl.SliceLayout(0, LAYOUT)))
    return move_window(window, extent, PLACE * part.shape[1])


@gluon.jit
def fetch_vectors(
    blank: tl.tensor, fusion: Fusion, extent: Extent, tile: Tile, FIRST: gl.constexpr, UNITS: gl.constexpr
) -> tl.tuple:
    """Each unit's operands, so that they arrive during the K loop. A whole matrix gets only as far as L2."""
    part = _parts_of(blank, extent)[0]
    OWN: gl.constexpr = part.type.layout
    # A thread's results span a quarter of the rows. Loading a value for each would take as many registers.
    BY_ROW: gl.constexpr = _ROW_TO_A_THREAD if part.shape[0] > 16 else OWN
    by_row = _window(part, extent, tile, FIRST, BY_ROW)
    values: tl.tuple = ()
    for unit in gl.static_range(UNITS):
        own = _window(part, extent, tile, FIRST + unit, OWN)
        for place in gl.static_range(fusion.operand_count):
            if fusion.operands[place].row_stride is None:
                values += (load_operand(fusion.operands[place], own),)
            elif fusion.operands[place].column_stride is not None:
                column = gl.minimum(tile.first_column + (FIRST + unit) * part.shape[1], extent.columns - 1)
                lines = locate(fusion.operands[place], by_row, column)
                prefetch(gl.where(by_row.live_rows, lines, fusion.operands[place].pointer))
                values += (tile.group,)  # only holds the place
            elif unit == 0:
                values += (load_operand(fusion.operands[place], by_row),)
            else:
                values += (values[place],)
    return values


@gluon.jit
def finish_units(
    accumulators: tl.tuple,
    fetched: tl.tuple,
    fusion: Fusion,
    extent: Extent,
    tile: Tile,
    STORE: gl.constexpr,
    FIRST: gl.constexpr,
) -> None:
    OWN: gl.constexpr = _parts_of(accumulators[0], extent)[0].type.layout
    WIDE: gl.constexpr = _wide(UNIT if extent.pairing == "none" else UNIT // 2)
    # In its own layout, a thread would move a matrix two bytes at a time, with an address for each row.
    SHUFFLES: gl.constexpr = accumulators[0].shape[1] >= 64
    for unit in gl.static_range(len(accumulators)):
        parts = _parts_of(accumulators[unit], extent)
        own = _window(parts[0], extent, tile, FIRST + unit, OWN)
        wide = _window(parts[0], extent, tile, FIRST + unit, WIDE)
        values: tl.tuple = ()
        for place in gl.static_range(fusion.operand_count):
            value = fetched[unit * fusion.operand_count + place]
            if fusion.operands[place].row_stride is None:
                values += (value,)
            elif fusion.operands[place].column_stride is None:
                values += (gl.convert_layout(value, OWN),)
            elif SHUFFLES:
                values += (gl.convert_layout(load_operand(fusion.operands[place], wide), OWN),)
            else:
                values += (load_operand(fusion.operands[place], own),)
        if SHUFFLES and fusion.keeps:
            result = finish_and_shuffle_kept(fusion, wide, parts, values, WIDE)
        else:
            result = finish(fusion, own, parts, values)
        STORE(result, fusion, own, extent, tile, FIRST + unit)


@gluon.constexpr_function
def _wide(columns: int) -> gl.BlockedLayout:
    """Each thread has 8 consecutive columns."""
    return gl.BlockedLayout([1, 8], [32 // (columns // 8), columns // 8], [4, 1], [1, 0])


@gluon.jit
def direct_store(
    result: tl.tensor, fusion: Fusion, own: Window, extent: Extent, tile: Tile, PLACE: gl.constexpr
) -> None:
    store(fusion, own, result)


@gluon.jit
def cshuffle_store(
    result: tl.tensor, fusion: Fusion, own: Window, extent: Extent, tile: Tile, PLACE: gl.constexpr
) -> None:
    """Transpose through shared memory, so that each thread stores 8 consecutive columns."""
    WIDE: gl.constexpr = _wide(result.shape[1])
    store(fusion, _window(result, extent, tile, PLACE, WIDE), gl.convert_layout(result, WIDE))
