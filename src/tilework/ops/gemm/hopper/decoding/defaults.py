"""The decoding pipeline's tiles.

One warp decodes at under half an instruction a cycle, so short tiles want four consumers on an SM, in
several blocks. Tall ones want two units for each consumer, which halves what they read of a from L2.
Short tiles were swept on an H100, and tall ones on an H200, which has the same SMs.
"""

from dataclasses import replace
from typing import Any

import torch

from tilework.ops.gemm.hopper.decoding import layouts
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.counts import least
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import ceil_div, clamp

PIPELINE = "hopper-decoding"
_SHORT = [(64, 256, 4, 4), (128, 512, 8, 2), (128, 256, 8, 3), (256, 128, 8, 4)]
TRIALS = [
    *((PIPELINE, "direct", rows, *tiles) for rows in (8, 16) for tiles in _SHORT),
    *((PIPELINE, "cshuffle", rows, *tiles) for rows in (32, 64) for tiles in (*_SHORT[2:], (128, 128, 4, 4))),
    *((PIPELINE, "cshuffle", rows, 256, 128, 8, 4) for rows in (128, 144)),
]

_SHORT_K = 256  # opening a tile and finishing it then take as long as its steps
_SHORTEST_SPLIT = 1280  # of K. With less, the second launch takes longer than splitting saves


def tallest(product: Product, mean: float) -> int:
    """A tile of a few rows takes two thirds as long as a full one, and a tail adds only a fifth. So 144 pays
    where groups of `mean` rows would often just overflow one or two tiles of 128."""
    if not product.grouped or _needs_partial_sums(product) or product.k <= _SHORT_K:
        return 128
    if product.decode and 0 < product.decode.group_size < 32:
        return 128  # a tail's rows and so many scales make the producer spill, which cost a fifth
    usual = mean + mean**0.5  # one standard deviation up
    return 144 if 124 < usual <= 156 or 248 < usual <= 296 else 128


def choose(product: Product, gpu: Gpu, tile_m: int, **settled: Any) -> GemmPolicy | None:
    if tile_m <= 32 and product.k_in_element == 1:
        return None  # plain Triton decodes whole bytes as fast as memory delivers them
    tile_n, tile_k, warps, blocks = (_short if tile_m <= 32 else _tall)(product, gpu, tile_m)
    # Short tiles store too little to repay CShuffle. For fp32 it would take a stage's shared memory.
    epilogue = "cshuffle" if tile_m >= 32 and product.out.buffer.dtype.itemsize == 2 else "direct"
    policy = GemmPolicy(PIPELINE, epilogue, tile_m, tile_n, tile_k, warps, 2, **settled)
    policy = replace(policy, stages=clamp(layouts.stages_that_fit(product, policy, gpu, blocks), 2, 6))
    return policy if product.grouped and not product.row_groups else _split(policy, product, gpu)


def _short(product: Product, gpu: Gpu, tile_m: int) -> tuple[int, int, int, int]:
    """tile_n, tile_k, warps, and blocks on an SM."""
    if product.planes > 1:  # bound by memory, which likes long runs of each plane
        return (64, 256, 4, 2) if tile_m <= 16 else (128, 128, 4, 2)
    narrow = 64, 256, 4, 4  # these spread evenly over the SMs where there is little work
    if product.row_groups:
        return narrow
    if tile_m == 32 and product.k_block:
        return 128, 128, 8, 2  # with longer steps it was 7% slower
    if tile_m < 32 and product.k <= _SHORT_K and _tiles(product, tile_m, 256) >= 5 * gpu.processors:
        return 256, 128, 8, 2  # half as many to open and finish
    if tile_m == 8 and max(product.k, product.columns) < 4096:
        return narrow
    # DRAM is up to 4% faster with runs of 256 bytes than of 128, and slower still with 64.
    return 128, 512 if tile_m == 8 and product.k >= 1024 and not product.widened else 256, 8, 2


def _tall(product: Product, gpu: Gpu, tile_m: int) -> tuple[int, int, int, int]:
    if product.widened:  # each step's sum is scaled, so steps are as long as fp8 sums may be
        return (128, 256, 4, 2) if tile_m == 64 else (128, 256, 8, 1)
    is_sparse = tile_m < 144 and 2 * _tiles(product, tile_m, 256) <= gpu.processors
    if is_sparse or (tile_m == 128 and _needs_partial_sums(product)):
        return 128, 128, 8, 1
    return 256, 128, 8, 1


def _tiles(product: Product, tile_m: int, tile_n: int) -> int:
    """About how many there will be."""
    rows = max(least(product.groups, product.rows), ceil_div(product.rows, tile_m))
    return rows * ceil_div(product.b.shape[2], tile_n)


def _needs_partial_sums(product: Product) -> bool:
    """A finer result than bf16 would show that each weight was rounded."""
    may_round = layouts.can_scale_weights(product) and product.out.buffer.dtype == torch.bfloat16
    return product.widened is not None or (product.k_block is not None and not may_round)


def _split(policy: GemmPolicy, product: Product, gpu: Gpu) -> GemmPolicy:
    """Where tiles are too few to give every SM its consumers, share K among blocks."""
    tiles = product.tiles(1 if product.row_groups else policy.tile_m, policy.tile_n)
    slots, splits = layouts.budget(product, policy, gpu).blocks * gpu.processors, 1
    while splits < 8 and product.k >= 2 * splits * _SHORTEST_SPLIT and 2 * splits * tiles <= slots:
        splits *= 2
    return replace(policy, split_k=splits)
