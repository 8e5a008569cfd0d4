"""One step of K in plain Triton: load a and b, decode b, multiply, and apply any block scales.

Block scales change along K, so they apply to each step's sum. All other scales wait for the epilogue.
"""

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Blocks, Extent, Factors, Tile, Tiling, Window
from tilework.ops.gemm.common.partitioner import b_columns, locate
from tilework.tile.window import addresses_in


@triton.jit
def step_range(factors: Factors, step: tl.tensor, tiling: Tiling) -> tuple[tl.tensor, tl.tensor]:
    """Where in K a step starts, and where it must end: no step spans two blocks of scales."""
    if factors.ragged_block == 0:
        return step * tiling.depth, factors.depth
    else:
        steps: tl.constexpr = (factors.ragged_block + tiling.depth - 1) // tiling.depth
        block = step // steps
        start = block * factors.ragged_block
        end = tl.minimum(start + factors.ragged_block, factors.depth)
        return start + (step - block * steps) * tiling.depth, end


@triton.jit
def load_a(factors: Factors, window: Window, step: tl.tensor, tiling: Tiling) -> tl.tensor:
    """One step of a, [tiling.rows, tiling.depth]: gathered if need be, and zero past its edges."""
    ks = tl.arange(0, tiling.depth)[None, :]
    first, end = step_range(factors, step, tiling)
    live = window.live_rows
    if (
        factors.ragged_block % factors.codes_in_byte
    ):  # a step may start mid-byte, and b's starts with the byte
        ks -= first % 2
        live &= ks >= -(first % factors.ragged_block)  # not the last input of the group before
    if not factors.whole_steps:
        live &= ks < end - first
    pointers = locate(factors.a, window, ks) + tl.cast(first, tl.int64) * factors.a.column_stride
    a = tl.load(pointers, live, other=0.0)
    return a if factors.widened is None else a.to(tl.float16).to(factors.widened)


@triton.jit
def load_b(factors: Factors, extent: Extent, tile: Tile, step: tl.tensor, tiling: Tiling) -> tl.tensor:
    """One step of the tile's group of b, [tiling.depth, tiling.columns], decoded.

    Past its edges it is zero, or with packed codes merely finite.
    """
    if factors.codes_in_byte == 2:
        pairs = _load_pairs(factors, extent, tile, step, tiling)
        return decoded_pairs(factors, extent, tile, step, tiling, pairs)
    elif factors.planes == 3:
        return decoded(factors, _load_planes(factors, extent, tile, step, tiling)).T
    else:
        columns, live = b_columns(extent, tile, tiling)
        ks = tl.arange(0, tiling.depth)[:, None]
        first, end = step_range(factors, step, tiling)
        live = live[None, :]
        if not factors.whole_steps:
            live &= ks < end - first
        pointers = addresses_in(factors.b, tile.group, ks, columns[None, :])
        codes = tl.load(pointers + tl.cast(first, tl.int64) * factors.b.row_stride, live, other=0.0)
        return decoded(factors, codes)


@triton.jit
def decoded(factors: Factors, codes: tl.tensor) -> tl.tensor:
    if factors.decode is None:
        return codes
    else:
        return _decode(factors, codes, None)


@triton.jit
def _decode(factors: Factors, codes: tl.tensor, entries: tl.tensor) -> tl.tensor:
    if factors.widened is None:
        return factors.decode(codes, entries, factors.a.pointer.dtype.element_ty, factors.capability)
    else:
        return factors.decode(codes, entries, factors.widened.value, factors.capability)


@triton.jit
def _load_planes(factors: Factors, extent: Extent, tile: Tile, step: tl.tensor, tiling: Tiling) -> tl.tuple:
    """A step of each of three planes, as [columns, K / 4]."""
    columns, live = b_columns(extent, tile, tiling)
    places, start = tl.arange(0, tiling.depth // 4)[None, :], step * (tiling.depth // 4)
    first = addresses_in(factors.b, tile.group, places, columns[:, None])
    first += tl.cast(start, tl.int64) * factors.b.row_stride
    plane = tl.cast(factors.b_length, tl.int64) * factors.b.row_stride
    live = live[:, None]
    if not factors.whole_steps:
        live &= places < factors.b_length - start
    return (
        tl.load(first, live, other=0),
        tl.load(first + plane, live, other=0),
        tl.load(first + 2 * plane, live, other=0),
    )


@triton.jit
def _load_pairs(factors: Factors, extent: Extent, tile: Tile, step: tl.tensor, tiling: Tiling) -> tl.tensor:
    """A step of 4-bit codes, as [columns, bytes]."""
    columns, live = b_columns(extent, tile, tiling)
    first, end = step_range(factors, step, tiling)
    places = tl.arange(0, tiling.depth // 2)[None, :]
    start = first // 2 if factors.ragged_block else step * (tiling.depth // 2)  # this shows the alignment
    pointers = addresses_in(factors.b, tile.group, places, columns[:, None])
    pointers += tl.cast(start, tl.int64) * factors.b.row_stride
    live = live[:, None]
    length = (end + 1) // 2 - start if factors.ragged_block else factors.b_length - start
    return tl.load(pointers, live if factors.whole_steps else live & (places < length), other=0)


@triton.jit
def decoded_pairs(
    factors: Factors, extent: Extent, tile: Tile, step: tl.tensor, tiling: Tiling, codes: tl.tensor
) -> tl.tensor:
    """From bytes [columns, K / 2] to weights [K, columns], with the step's zero points or scales."""
    entries = None
    if factors.b_table.depth > 0:
        columns, live = b_columns(extent, tile, tiling)
        COUNT: tl.constexpr = (
            1 if factors.b_table.covers_tile else (tiling.depth - 1) // factors.b_table.depth + 1
        )
        if COUNT == 1:
            groups = tl.full((1, 1), step_range(factors, step, tiling)[0] // factors.b_table.depth, tl.int32)
        else:
            groups = step * COUNT + tl.arange(0, COUNT)[None, :]
        live = live[:, None]
        if not factors.whole_steps:
            live &= groups < tl.cdiv(factors.depth, factors.b_table.depth)
        entries = tl.load(addresses_in(factors.b_table, tile.group, groups, columns[:, None]), live, other=0)
    return _decode(factors, codes, entries).T


@triton.jit
def multiply_add(
    accumulator: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    factors: Factors,
    extent: Extent,
    tile: Tile,
    window: Window,
    step: tl.tensor,
    tiling: Tiling,
) -> tl.tensor:
    """`accumulator + a @ b`, with the step's block scales and the precision that the dtype needs."""
    return scaled_dot(a, b, accumulator, factors, block_scales(factors, extent, tile, window, step, tiling))


@triton.jit
def scaled_dot(
    a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, factors: Factors, scales: tl.tensor
) -> tl.tensor:
    if factors.a_blocks.depth + factors.b_blocks.depth > 0:
        partial = tl.dot(a, b, input_precision="ieee").to(tl.float32)
        return tl.fma(partial, scales.broadcast_to(partial.shape), accumulator)
    elif a.dtype != b.dtype and not a.dtype.is_fp8():
        # One is fp16, and the other has as few significant bits but a wider range. TF32 holds both exactly.
        PRECISION: tl.constexpr = "tf32" if factors.capability > 0 else "ieee"
        return tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator, input_precision=PRECISION)
    elif not a.dtype.is_fp8() or factors.fast_sums:
        return tl.dot(a, b, accumulator, input_precision="ieee", out_dtype=accumulator.dtype)
    elif factors.capability == 90:
        return tl.dot(a, b, accumulator, max_num_imprecise_acc=a.shape[1])
    else:
        # Triton honours that keyword only for wgmma. Here it just keeps the addition out of the MMA.
        return accumulator + tl.dot(a, b, max_num_imprecise_acc=a.shape[1])


@triton.jit
def block_scales(
    factors: Factors, extent: Extent, tile: Tile, window: Window, step: tl.tensor, tiling: Tiling
) -> tl.tensor:
    """The product of a's and b's block scales for this step. It broadcasts against the accumulator."""
    k = step_range(factors, step, tiling)[0]
    return _a_scales(factors, window, k) * _b_scales(factors, extent, tile, k, tiling)


@triton.jit
def _a_scales(factors: Factors, window: Window, k: tl.tensor) -> tl.tensor:
    """[rows, 1]"""
    if factors.a_blocks.depth == 0:
        return tl.full((1, 1), 1.0, tl.float32)
    else:
        block = k // factors.a_blocks.depth
        return tl.load(locate(factors.a_blocks, window, block), window.live_rows, other=0.0).to(tl.float32)


@triton.jit
def _b_scales(factors: Factors, extent: Extent, tile: Tile, k: tl.tensor, tiling: Tiling) -> tl.tensor:
    """[1, columns], or [1, 1] if one serves the whole tile."""
    if factors.b_blocks.depth == 0:
        return tl.full((1, 1), 1.0, tl.float32)
    else:
        first = addresses_in(factors.b_blocks, tile.group, k // factors.b_blocks.depth, 0)
        if not factors.b_blocks.covers_tile:
            columns, live = b_columns(extent, tile, tiling)
            scales = tl.load(first + _offset(factors.b_blocks, columns), live, other=0.0)
            return scales.to(tl.float32)[None, :]
        elif extent.pairing == "halves":
            gate = tl.load(first + _offset(factors.b_blocks, tile.first_column))
            up = tl.load(first + _offset(factors.b_blocks, tile.first_column + extent.columns))
            return tl.where(tl.arange(0, tiling.columns)[None, :] < tiling.width, gate, up).to(tl.float32)
        else:
            column = tile.first_column * (tiling.columns // tiling.width)
            return tl.full((1, 1), tl.load(first + _offset(factors.b_blocks, column)), tl.float32)


@triton.jit
def _offset(blocks: Blocks, columns: tl.tensor) -> tl.tensor:
    return (columns // blocks.columns).to(tl.int64) * blocks.column_stride
