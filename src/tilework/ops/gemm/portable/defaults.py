"""The portable back end's tiles."""

from dataclasses import replace
from typing import Any

import torch

from tilework.ops.gemm.common.tensor_maps import tma_can_load_b
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.counts import least
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import ceil_div, clamp, power_of_two

WIDEST_PROMOTED = 128  # two accumulators of 256 columns would spill
SHORTEST_IN_PLANES = 64  # the K of one block of bf12

# Lengths of K, in bytes.
_SHORT_K = 512  # a tile is two or four steps, so its prologue and epilogue are most of its time
_LONG_K = 4096  # from here the epilogue hardly counts
_FEWEST_STEPS_IN_SPLIT = 8  # or the merge's launch costs more than the split gains

_FEW_ROWS = [(64, 256, 4, 3), (64, 256, 4, 4), (128, 128, 4, 3), (128, 256, 4, 3)]
_FEWEST_ROWS = [*_FEW_ROWS, (32, 512, 4, 4), (64, 256, 4, 2), (64, 256, 4, 6), (128, 256, 4, 2)]
TRIALS: list[tuple[Any, ...]] = [
    *(("swapped", "direct", 16, *tiles) for tiles in _FEWEST_ROWS),
    *(("swapped", "direct", 32, *tiles) for tiles in _FEW_ROWS),
    *(("tma", "direct", 64, 128, *rest) for rest in ((128, 4, 2), (128, 4, 3), (256, 4, 4))),
    *(("tma", "direct", 128, *tiles) for tiles in ((128, 128, 8, 3), (256, 128, 8, 4))),
]


def choose(product: Product, gpu: Gpu, tile_m: int, **settled: Any) -> GemmPolicy:
    tile_n, k_bytes, warps, stages = _shape(product, tile_m)
    pipeline = "pointer"
    if product.ranges:
        warps = warps if min(tile_m, product.columns) >= 64 else 4
    elif product.planes > 1:
        pipeline = "swapped"  # only wgmma's tall operand can stay in the registers where it was decoded
    elif product.dtype != torch.float32 and tile_m <= 32:
        pipeline = "pointer" if product.decode and tile_m == 16 else "swapped"
    elif product.dtype != torch.float32 and gpu.has_tma and tma_can_load_b(product):
        pipeline = "tma"
    sums_twice = product.k_block or (product.is_fp8 and not settled["fast_sums"])
    tile_n = min(tile_n, WIDEST_PROMOTED if sums_twice else 256, max(32, power_of_two(product.b.shape[2])))
    shortest = SHORTEST_IN_PLANES if product.planes > 1 else 32
    tile_k = min(
        k_bytes // product.b.dtype.itemsize, max(shortest, power_of_two(product.k_block or product.k))
    )
    while stages > 2 and stages * product.stage_bytes(tile_m, tile_n, tile_k) > gpu.shared_bytes:
        stages -= 1
    while stages * product.stage_bytes(tile_m, tile_n, tile_k) > gpu.shared_bytes:
        if product.planes > 1 and tile_k > shortest:  # its steps are so long that a alone may not fit
            tile_k //= 2
        else:
            tile_n //= 2
    policy = GemmPolicy(pipeline, "direct", tile_m, tile_n, tile_k, warps, stages, **settled)
    if _is_thin(product, tile_m):
        return _thin(policy, product)
    if product.row_groups is not None:
        return _for_long_columns(policy, product, gpu)
    return policy if product.grouped or product.ranges else _spread(policy, product, gpu)


def _shape(product: Product, tile_m: int) -> tuple[int, int, int, int]:
    """tile_n, tile_k in bytes of b, warps and stages.

    Under 128 rows the time is that of reading b. A long K then wants many bytes in flight, and a short one
    wants small blocks, so that several fit on an SM and one's prologue hides behind another's work.
    """
    k_bytes = product.k_bytes
    if product.planes > 1:
        return _shape_for_planes(product, tile_m)
    if product.dtype == torch.float32:
        return 64, 32 * product.b.dtype.itemsize, 4, 3
    if product.decode:
        return _shape_for_decoding(product, tile_m)
    if tile_m <= 32:
        steps = max(ceil_div(k_bytes, 256), 1)
        if steps > 4:
            return 64, 256, 4, 6 if k_bytes >= 2 * _LONG_K and product.b.shape[2] >= 4096 else 4
        # A stage that is never filled only lowers occupancy.
        if product.rows <= 32:
            return 64, 256, 4, min(steps + 1, 4)
        return 128 if k_bytes <= _SHORT_K else 64, 256, 4, min(steps + 1, 3)
    if tile_m == 64:
        if k_bytes >= _LONG_K:
            return 128, 256, 4, 4
        is_plain_fp8 = product.is_fp8 and not product.k_block  # which was slower with two stages
        return 128, 128, 4, 2 if k_bytes <= 256 and not is_plain_fp8 else 3
    return (128, 128, 8, 3) if product.is_half_empty else (256, 128, 8, 4)


def _shape_for_decoding(product: Product, tile_m: int) -> tuple[int, int, int, int]:
    """Decoding b takes about half of an SM's issue slots, so small blocks that share an SM hide its latency.

    Up to 32 rows, these shapes make Triton use mma.sync, whose operands it reads 8 codes at a time. For
    wgmma it reads 2, and the layer took a third longer.
    """
    if tile_m >= 64:
        return 128, 64, 4, 5 if tile_m == 64 else 4
    if tile_m == 32:
        return 64, 128, 2, 3
    if product.k_bytes <= _SHORT_K and product.rows > 32:
        return 128, 128, 4, 3
    if tile_m == 8 and product.k_bytes >= 2 * _LONG_K:
        return 32, 512, 2, 3
    if tile_m == 8 and product.k_bytes >= _LONG_K and product.rows <= 128:
        return 16, 256, 1, 4
    return 64, 128 if tile_m == 16 and product.k_bytes < 2048 else 256, 4, 3


def _shape_for_planes(product: Product, tile_m: int) -> tuple[int, int, int, int]:
    """Not swept. On sm_90 none spills, and in 16 bits each weight is decoded once."""
    if product.dtype == torch.float32:
        return 64, 2 * SHORTEST_IN_PLANES, 4 if tile_m <= 16 else 8, 3
    return (64, 512, 4, 3) if tile_m <= 32 else (128, 256, 8, 3)


def _is_thin(product: Product, tile_m: int) -> bool:
    """Whether it is an adapter's, over many rows: it reads one tall matrix, and multiplies little."""
    if product.dtype.itemsize != 2 or product.decode or product.parts > 1:
        return False
    if product.ranges:
        return min(product.rows_in_a, product.columns) <= 32
    return product.grouped and tile_m == 128 and product.columns <= 32


def _thin(policy: GemmPolicy, product: Product) -> GemmPolicy:
    """Small blocks, so that several on an SM keep memory busy."""
    tile_n, stages = clamp(power_of_two(product.columns), 16, 128), 3 if product.ranges else 4
    return replace(policy, tile_n=tile_n, tile_k=min(policy.tile_k, 64), warps=4, stages=stages)


def _for_long_columns(policy: GemmPolicy, product: Product, gpu: Gpu) -> GemmPolicy:
    """For one row to a tile, and a long K on too few SMs.

    Split-K's merge costs a launch. With Hopper's shared memory, more stages do better.
    """
    leaves_sms_idle = 2 * product.tiles(1, policy.tile_n) <= gpu.processors
    is_plain = not product.decode and product.dtype != torch.float32
    if gpu.is_hopper and is_plain and leaves_sms_idle and product.k_bytes > _LONG_K:
        if product.is_fp8:  # only wgmma multiplies it at full speed, and that takes 64 columns
            return replace(policy, stages=5 if policy.tile_k > 128 else 8)
        return replace(policy, tile_n=32, warps=2, stages=10)
    if product.k_bytes < 2 * _LONG_K:
        return policy
    # With PDL, blocks crowd onto the SMs that are free first, which then cannot decode fast enough.
    return replace(policy, split_k=1 + leaves_sms_idle, overlap=policy.overlap and not product.decode)


def _spread(policy: GemmPolicy, product: Product, gpu: Gpu) -> GemmPolicy:
    """Give idle SMs work: by narrower tiles first, and then by split-K."""
    tile_n = policy.tile_n
    while tile_n > 64 and 2 * product.tiles(policy.tile_m, tile_n) <= gpu.processors:
        tile_n //= 2
    idle = gpu.processors // clamp(product.tiles(policy.tile_m, tile_n), 1, gpu.processors + 1)
    splits = least(idle if idle >= 4 else 1, min(product.k // (policy.tile_k * _FEWEST_STEPS_IN_SPLIT), 16))
    return replace(policy, tile_n=tile_n, split_k=power_of_two(splits + 1) // 2 or 1)
