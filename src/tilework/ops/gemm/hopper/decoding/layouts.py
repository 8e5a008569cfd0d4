"""The decoding kernel's TMA descriptors, and how it divides an SM's shared memory and registers."""

import math
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl

from tilework.formats.format import Fragments
from tilework.ops.gemm.hopper.arguments import GROUP_THREADS
from tilework.ops.gemm.hopper.decoding.arguments import PAIRED, UNIT, Staging, Table
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.buffer import VECTOR_BYTES, Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import TensorMap, Varying
from tilework.runtime.sizes import ceil_div

_SWIZZLE = 128  # bytes: the widest, and so the most that a row of a TMA box may have
_REGISTERS = 512  # an SM's, for each thread of a warpgroup
_RESERVED = 1024  # bytes of shared memory that each block costs beyond its own
_ONE_BLOCK = 2**30  # a K that no row reaches


class Budget(NamedTuple):
    blocks: int  # on an SM
    registers: int  # a thread's, at launch
    producer: int  # and after setmaxnreg
    consumer: int


def b_by_pairs(product: Product) -> Buffer:
    """b as [groups, blocks, 2, 8, K]. In a gated product, a block is 8 gate columns and their up columns."""
    groups, k, columns = product.b.shape
    group_stride, k_stride, stride = product.b.strides
    side = PAIRED.value
    steps = {"none": (2 * side, side, 1), "halves": (side, columns // 2, 1), "interleaved": (2 * side, 1, 2)}
    strides = [each * stride for each in steps[product.pairing]]
    shape = groups, columns // (2 * side), 2, side, k
    return product.b.view(shape, (group_stride if groups > 1 else stride, *strides, k_stride))


def can_scale_weights(product: Product) -> bool:
    """Whether rounding each weight to bf16 would do: 4-bit codes are far coarser, and bf16 has the range."""
    return product.codes_in_byte > 1 and product.a.buffer.dtype == torch.bfloat16


def summed_k(product: Product, policy: GemmPolicy) -> int:
    """How much of K wgmma sums before a scale is applied, or 0 if it sums all."""
    if product.widened:
        return policy.tile_k
    # Two units of 128 rows leave no registers for a partial sum.
    if can_scale_weights(product) and policy.tile_m >= 128 and policy.tile_n == 32 * policy.warps:
        return 0
    return min(product.k_block or 0, policy.tile_k)


def stage_bytes(product: Product, policy: GemmPolicy) -> int:
    assert product.decode is not None
    entries = ceil_div(policy.tile_k, product.decode.group_size) if product.decode.table else 0
    of_scales = _scales_in_step(product, policy) * (4 if summed_k(product, policy) else 2)
    of_column = product.planes * _plane_bytes(product, policy.tile_k) + 2 * entries + of_scales
    return policy.tile_m * policy.tile_k * product.a.buffer.dtype.itemsize + policy.tile_n * of_column


def _scales_in_step(product: Product, policy: GemmPolicy) -> int:
    return ceil_div(policy.tile_k, product.k_block) if product.k_block else int(product.widened is not None)


def budget(product: Product, policy: GemmPolicy, gpu: Gpu) -> Budget:
    """As many blocks as an SM's shared memory and registers hold, so that one's stalls hide in the others."""
    consumers = policy.warps // 4
    accumulators = policy.tile_n // (consumers * UNIT.value) + bool(summed_k(product, policy))
    needed = accumulators * policy.tile_m // 2 + 64  # two chunks of weights, their codes, and addresses
    producer = 56 if policy.tile_m > 32 else 48
    shared = policy.stages * stage_bytes(product, policy) + _other_bytes(policy)
    most = min((gpu.shared_bytes + _RESERVED) // shared, 4)
    for blocks in range(max(most, 1), 0, -1):
        registers = _REGISTERS // (blocks * (consumers + 1)) // 8 * 8
        consumer = min((registers * (consumers + 1) - producer) // consumers // 8 * 8, 232)
        if consumer >= needed:
            break
    registers = min(registers, 168)
    return Budget(blocks, registers, registers * (consumers + 1) - consumers * consumer, consumer)


def stages_that_fit(product: Product, policy: GemmPolicy, gpu: Gpu, blocks: int) -> int:
    return ((gpu.shared_bytes + _RESERVED) // blocks - _other_bytes(policy)) // stage_bytes(product, policy)


def _other_bytes(policy: GemmPolicy) -> int:
    """Of a block's shared memory. Most is what Triton takes for each consumer's changes of layout."""
    return policy.warps // 4 * (min(128 * policy.tile_m, 4096) + 256) + _RESERVED


def layouts(product: Product, policy: GemmPolicy, shares: Budget) -> dict[str, Any]:
    decode, dtype = product.decode, product.a.buffer.dtype
    assert decode is not None
    fragments = dict(decode.fragments).get(dtype, Fragments(None, None))
    summed, consumers = summed_k(product, policy), policy.warps // 4
    chunk = min(64, summed or 64)
    box_bytes = min(_plane_bytes(product, policy.tile_k), _SWIZZLE)
    a_layout = gl.NVMMASharedLayout(chunk * dtype.itemsize, 8 * dtype.itemsize)
    bits = 8 * product.b.dtype.itemsize
    box = 1, policy.tile_n // (2 * PAIRED.value), 2, PAIRED.value, box_bytes * 8 // bits
    rows = min(policy.tile_m, 128)
    # Where rows are many, a group's last tile is worth a shorter wgmma. Each height is a copy of the loop.
    heights = {64: 2, 128: 2, 144: 3}.get(policy.tile_m, 1) if product.grouped else 1
    is_by_row = decode.one_a_step and not product.k_block
    entries = _table(decode.table, _ONE_BLOCK if is_by_row else decode.group_size, 1, policy)
    blocks = product.b_blocks
    scales = _table(blocks.term.buffer.mT, blocks.k, blocks.columns, policy) if blocks else Table()
    return {
        "entries": entries,
        "scales": scales,
        "b_map": TensorMap(b_by_pairs(product), box, gl.NVMMASharedLayout(box_bytes, bits, rank=5)),
        "staging": Staging(
            stages=policy.stages,
            consumers=consumers,
            units=policy.tile_n // (consumers * UNIT.value),
            rows=rows,
            has_tail=policy.tile_m > rows,
            heights=heights,
            chunk=chunk,
            chunks=policy.tile_k // chunk,
            boxes=product.planes * _plane_bytes(product, policy.tile_k) // box_bytes,
            entries_in_step=entries.in_step,
            scales_in_step=_scales_in_step(product, policy),
            summed=summed,
            **fragments._asdict(),
            a_layout=a_layout,
            b_layout=gl.NVMMASharedLayout(box_bytes, bits),
            gather_layout=_gather_layout(policy.tile_m, VECTOR_BYTES // dtype.itemsize),
            producer_registers=shares.producer,
            consumer_registers=shares.consumer,
            looks_ahead=policy.tile_m >= 64,
            # With a short K, looking a tile up takes as long as computing it. A neighbour needs no lookup.
            in_runs=policy.band == policy.split_k == 1 and product.k <= 1024 and heights == 1,
        ),
    }


def _plane_bytes(product: Product, tile_k: int) -> int:
    """Of one column in a step."""
    return tile_k // product.k_in_element * product.b.dtype.itemsize


def _gather_layout(rows: int, vector: int) -> Any:
    """Eight lanes copy one cache line, and a warp four rows."""
    warps = [4, 1] if rows > 8 else [2, 2]
    return gl.BlockedLayout([1, vector], [4, 8], warps, [1, 0])


def _table(values: Buffer | None, depth: int, columns: int, policy: GemmPolicy) -> Table:
    """From `values` [groups, blocks of columns, blocks of K]."""
    if values is None:
        return Table()
    (groups, _, length), (group_stride, column_stride, block_stride) = values.shape, values.strides
    group_stride = group_stride if groups > 1 else 0
    in_step = ceil_div(policy.tile_k, depth)
    widest = VECTOR_BYTES // values.dtype.itemsize if values.aligned and block_stride == 1 else 1
    of_thread = ceil_div(in_step * policy.tile_n, GROUP_THREADS.value)
    vector = math.gcd(widest, of_thread, in_step, length, group_stride, column_stride)
    across = in_step // vector
    layout = gl.BlockedLayout([1, vector], [32 // across, across], [4, 1], [1, 0])
    counted = Varying(group_stride // vector), Varying(column_stride // vector)
    sizes = vector, depth, columns, in_step
    return Table(values, *counted, block_stride, Varying(length // vector), *sizes, layout)
