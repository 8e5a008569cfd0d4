"""A consumer's direct, CShuffle and quantising epilogues, with shared memory spelled out."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilework.ops.gemm.common.arguments import Extent, Fusion, Tile, Tiling, Window
from tilework.ops.gemm.common.fusion import arguments_of, finish, keep, load_operand, result_of, store
from tilework.ops.gemm.common.partitioner import locate, move_window, open_window
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.arguments import CONSUMER_ROWS, GROUP_WARPS, Staging
from tilework.ops.quant.epilogue import codes_of, scale_of
from tilework.tile.bits import magnitude_bits

_PREFETCH = gl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")


@gluon.jit
def slice_window(extent: Extent, tile: Tile, tiling: Tiling, LAYOUT: gl.constexpr) -> Window:
    rows = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))
    return open_window(extent, tile, rows, gl.arange(0, tiling.slice_width, gl.SliceLayout(0, LAYOUT)))


@gluon.jit
def warm_operands(fusion: Fusion, extent: Extent, tile: Tile, tiling: Tiling, staging: Staging) -> None:
    """Prefetch the tile's share of each full operand into L2, so that it arrives during the main loop."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [GROUP_WARPS, 1], [1, 0])
    for place in gl.static_range(fusion.operand_count):
        if staging.shuffled[place]:
            lines = 64 * gl.arange(0, tiling.width // 64, gl.SliceLayout(0, LAYOUT))
            window = open_window(extent, tile, gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT)), lines)
            pointers = locate(fusion.operands[place], window, window.columns)
            live = window.live_rows & window.live_columns
            prefetch(gl.where(live, pointers, fusion.operands[place].pointer))


@gluon.jit
def prefetch(pointers: tl.tensor) -> None:
    gl.inline_asm_elementwise(_PREFETCH, "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def fetch_slice(
    fusion: Fusion, extent: Extent, own: Window, wide: Window, right: tl.tensor, staging: Staging
) -> tuple[tl.tensor, ...]:
    """`own` and `wide` are the first slice, in wgmma's layout and in one of 16 bytes to a thread."""
    values: tl.tuple = ()
    for place in gl.static_range(fusion.operand_count):
        window = move_window(wide if staging.shuffled[place] or fusion.has_sink else own, extent, right)
        values += (load_operand(fusion.operands[place], window),)
    return values


@gluon.jit
def finish_slice(
    fusion: Fusion, own: Window, wide: Window, parts: tl.tuple, fetched: tl.tuple, staging: Staging
) -> tl.tensor:
    values: tl.tuple = ()
    for place in gl.static_range(fusion.operand_count):
        value = fetched[place]
        values += (gl.convert_layout(value, parts[0].type.layout) if staging.shuffled[place] else value,)
    if staging.shuffles_kept:
        return finish_and_shuffle_kept(fusion, wide, parts, values, staging.store_layout)
    else:
        return finish(fusion, own, parts, values)


@gluon.jit
def finish_and_shuffle_kept(
    fusion: Fusion, wide: Window, parts: tl.tuple, values: tl.tuple, WIDE: gl.constexpr
) -> tl.tensor:
    """`finish`, but what it keeps for a backward pass leaves 16 bytes to a thread."""
    arguments = arguments_of(fusion, parts, values)
    for part in gl.static_range(len(parts)):
        narrowed = arguments[part].to(fusion.kept[part].pointer.dtype.element_ty)
        keep(fusion.kept[part], wide, gl.convert_layout(narrowed, WIDE))
    return result_of(fusion, parts, values, arguments)


@gluon.jit
def sink_slices(
    fusion: Fusion,
    extent: Extent,
    wide: Window,
    slices: tl.tuple,
    upcoming: tl.tuple,
    slots: tl.tensor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    """With several operands and results, shuffling the sums once is cheaper than shuffling each of those.

    Filling all slots at once frees registers for the function, and lets it run in a loop. Unrolled beside a
    whole accumulator, it spilled, and took twice as long as the products.
    """
    for first in gl.static_range(0, len(slices), staging.out_slots):
        for slot in gl.static_range(staging.out_slots):
            slots.index(slot).store(slices[first + slot][0].to(slots.dtype))
        for place in range(first, first + staging.out_slots):
            fetched, following = upcoming, min(place + 1, len(slices) - 1) * tiling.slice_width
            upcoming = fetch_slice(fusion, extent, wide, wide, following, staging)
            parts = (slots.index(place - first).load(staging.store_layout),)
            window = move_window(wide, extent, place * tiling.slice_width)
            fusion.function(fusion.sink, window, arguments_of(fusion, parts, fetched))


@gluon.jit
def direct_store(
    result: tl.tensor,
    fusion: Fusion,
    tile: Tile,
    own: Window,
    wide: Window,
    column: tl.tensor,
    slot: None,
    out_map: None,
    staging: Staging,
) -> None:
    store(fusion, own, result)


@gluon.jit
def cshuffle_store(
    result: tl.tensor,
    fusion: Fusion,
    tile: Tile,
    own: Window,
    wide: Window,
    column: tl.tensor,
    slot: tl.tensor,
    out_map: tl.tensor_descriptor,
    staging: Staging,
) -> None:
    """Stage a slice in the output's order. A TMA store takes it from there, unless a group ends in it."""
    staged = slot.permute((1, 0)) if staging.out.transposed else slot
    if out_map is not None:
        tma.store_wait(staging.out_slots - 1)
        releases.barrier()
    staged.store(result)
    if out_map is None:
        store(fusion, wide, staged.load(staging.store_layout))
    elif tile.first_row + CONSUMER_ROWS <= tile.end_row:
        fence_async_shared()
        releases.barrier()
        corner = (column, tile.first_row) if staging.out.transposed else (tile.first_row, column)
        releases.tma_store(out_map, corner, slot)
    else:
        store(fusion, wide, staged.load(staging.store_layout))
        tma.store_wait(0)  # store_wait counts TMA stores, and this slice issued none, so drain them all


@gluon.jit
def quantizing_store(
    result: tl.tensor,
    fusion: Fusion,
    tile: Tile,
    own: Window,
    wide: Window,
    column: tl.tensor,
    slot: tl.tensor,
    out_map: None,
    staging: Staging,
) -> None:
    """A slice is one group of each row. It is staged as floats, since stmatrix takes no bytes."""
    CODE: gl.constexpr = fusion.out.pointer.dtype.element_ty
    slot.store(result)
    values = slot.load(staging.store_layout).to(gl.float32)
    scale, group = scale_of(magnitude_bits(values), CODE), column // result.shape[1]
    store(fusion, wide, codes_of(values, scale, CODE, False))
    exists = wide.live_rows & (group < fusion.out_scales.row_stride)
    gl.store(locate(fusion.out_scales, wide, group), scale, exists)
