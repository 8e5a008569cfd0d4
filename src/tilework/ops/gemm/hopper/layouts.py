"""The Hopper kernel's TMA descriptors, and its layouts in shared memory and in registers."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl

from tilework.ops.gemm.common import tensor_maps
from tilework.ops.gemm.common.arguments import LONGEST_FP8_SUM, Tiling
from tilework.ops.gemm.common.packing import epilogue_terms
from tilework.ops.gemm.common.tensor_maps import is_column_major
from tilework.ops.gemm.hopper.arguments import CONSUMER_ROWS, GROUP_WARPS, PROMOTED_COLUMNS, Box, Staging
from tilework.ops.gemm.hopper.schedule import pays_to_claim
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.buffer import VECTOR_BYTES, Buffer
from tilework.runtime.launch import TensorMap

_ROWS, _WARPS = CONSUMER_ROWS.value, GROUP_WARPS.value
_LANES = 32
_SLOT_BYTES = 256  # of a row, in all of a consumer's slots


def layouts(product: Product, tiling: Tiling, policy: GemmPolicy) -> dict[str, Any]:
    operands = epilogue_terms(product, policy)
    a_view, b_view = tensor_maps.a_in_memory_order(product), tensor_maps.b_in_memory_order(product)
    work = product.quantized_out
    out_view = tensor_maps.mappable_out(product) if policy.epilogue == "cshuffle" and not work else None
    dtype, out = product.dtype, product.out.buffer
    ranges, more = product.ranges, product.extension
    a_gather, b_gather = (ranges.a_gather, ranges.b_gather) if ranges else (product.a.gather, None)
    gathers = a_gather is not None or ranges is not None
    a = _box(_ROWS, tiling.depth, dtype, is_column_major(product.a.buffer))
    b = _box(tiling.depth, tiling.columns, dtype, is_column_major(product.b))
    staged = _box(_ROWS, tiling.slice_width, (work.x if work else out).dtype, is_column_major(out))
    shuffled = tuple(_is_worth_shuffling(term.buffer) and not staged.transposed for term in operands)
    shuffles_kept = product.kept is not None and not work
    # Two slots let a TMA store overlap the next slice, but any other shuffle needs that shared memory.
    two_slots = tiling.width > tiling.slice_width and not (any(shuffled) or shuffles_kept or work)
    out_slots = _SLOT_BYTES // (tiling.slice_width * out.dtype.itemsize) if product.sink else 1 + two_slots
    half_b = (1, b.rows // 2, b.columns) if b.transposed else (1, b.rows, b.columns // 2)
    is_long_fp8 = product.is_fp8 and product.k > LONGEST_FP8_SUM.value
    promotes = bool(product.k_block) or (is_long_fp8 and not policy.fast_sums)
    # cp.async copies at least four bytes. Narrow tiles have no shared memory left for them.
    scales = {each.term.buffer.dtype for each in (product.a_blocks, product.b_blocks) if each}
    copies_scales = scales == {torch.float32} and tiling.columns > PROMOTED_COLUMNS.value
    are_by_row = all(term.buffer.strides[2] == 0 for term in operands)  # so each takes two registers
    # Triton has no int8 wgmma of 256 columns.
    columns = PROMOTED_COLUMNS.value if promotes or dtype == torch.int8 else tiling.columns
    wgmma_shape = [16, columns, 32 // dtype.itemsize]  # M, N and K, for one warp
    return {
        "a_map": None if a_gather else TensorMap(a_view, (a.rows, a.columns), a.layout),
        "b_map": None if b_gather else TensorMap(b_view, half_b, _swizzled(dtype, rank=3)),
        "extra_a_map": more and TensorMap(tensor_maps.a_in_memory_order(more), (a.rows, a.columns), a.layout),
        "extra_b_map": more
        and TensorMap(tensor_maps.b_in_memory_order(more), half_b, _swizzled(dtype, rank=3)),
        "out_map": out_view and TensorMap(out_view, (staged.rows, staged.columns), staged.layout),
        "staging": Staging(
            a=a,
            b=b,
            out=staged,
            stages=policy.stages,
            out_slots=out_slots,
            shuffled=shuffled,
            accumulator_layout=gl.NVMMADistributedLayout([3, 0], [_WARPS, 1], wgmma_shape),
            gather_layout=_in_vectors(a._replace(transposed=False), dtype),
            store_layout=_in_vectors(staged, dtype if product.sink else out.dtype),
            producer_warps=_WARPS if gathers or copies_scales else 1,
            # The three warpgroups' registers a thread add up to 504. Gathering holds eight row addresses.
            producer_registers=56 if gathers else 40,
            consumer_registers=224 if gathers else 232,
            claims_tiles=pays_to_claim(product),
            shuffles_kept=shuffles_kept,
            copies_scales=copies_scales,
            fetches_early=tiling.columns == PROMOTED_COLUMNS.value or are_by_row,
            gathers=gathers,
            promotes=promotes,
        ),
    }


def _is_worth_shuffling(operand: Buffer) -> bool:
    """In the accumulator's layout, a thread would read a 16-bit matrix only four bytes at a time."""
    _, row_stride, column_stride = operand.strides
    return row_stride > 0 and column_stride == 1 and operand.dtype.itemsize == 2


def _box(rows: int, columns: int, dtype: torch.dtype, transposed: bool) -> Box:
    shape = (columns, rows) if transposed else (rows, columns)
    return Box(*shape, _swizzled(dtype, span=min(shape[1] * dtype.itemsize, 128)), transposed)


def _swizzled(dtype: torch.dtype, rank: int = 2, span: int = 128) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=span, element_bitwidth=8 * dtype.itemsize, rank=rank)


def _in_vectors(box: Box, dtype: torch.dtype) -> Any:
    """A layout of the box's matrix in which neighbouring lanes hold neighbouring vectors."""
    vector = VECTOR_BYTES // dtype.itemsize
    across = box.columns // vector
    parts = ([1, vector], [_LANES // across, across], [_WARPS, 1], [1, 0])
    return gl.BlockedLayout(*(part[::-1] if box.transposed else part for part in parts))
