"""The decoding pipeline's tiles.

One warp decodes at under half an instruction a cycle, so short tiles want four consumers on an SM, in
several blocks. Tall ones want two units for each consumer, which halves what they read of a from L2.
"""

from dataclasses import replace
from typing import Any

import torch

from tilework.ops.gemm.hopper.decoding import layouts
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.gpu import Gpu

# By tile_m: tile_n, tile_k, warps and blocks on an SM. Codes of 4 bits come first, then wider ones.
_SHAPES = {
    8: ((128, 256, 8, 2), (64, 256, 4, 2)),
    16: ((128, 256, 8, 2), (64, 256, 4, 2)),
    32: ((128, 128, 4, 3), (128, 128, 4, 2)),
    64: ((256, 128, 8, 1), (256, 128, 8, 1)),
    128: ((256, 128, 8, 1), (256, 64, 8, 1)),
    144: ((256, 128, 8, 1), (256, 64, 8, 1)),
}
_MOST_STAGES = 6
_SHORTEST_SPLIT = 1280  # of K. With less, the second launch takes longer than splitting saves


def tallest(product: Product) -> int:
    """A tile's time goes mostly to decoding, so a group that just overflows 128 rows should still be one."""
    return 144 if product.grouped and not _needs_partial_sums(product) else 128


def choose(product: Product, gpu: Gpu, tile_m: int, **settled: Any) -> GemmPolicy | None:
    if tile_m <= 32 and product.k_in_element == 1:
        return None  # plain Triton decodes whole bytes as fast as memory delivers them
    tile_n, tile_k, warps, blocks = _SHAPES[tile_m][product.codes_in_byte == 1]
    if tile_m == 128 and (_needs_partial_sums(product) or 2 * product.tiles(128, 256) <= gpu.processors):
        tile_n, tile_k = 128, 256 if product.widened else 128
    elif tile_m == 64 and product.widened:
        tile_n, tile_k, warps, blocks = 128, 256, 4, 2
    elif product.codes_in_byte > 1 and product.row_groups and product.k < 4096:
        tile_n, warps, blocks = 64, 4, 4  # one token's few, short tiles then spread evenly over the SMs
    elif product.codes_in_byte > 1 and tile_m <= 16 and product.k <= 256:
        tile_n, tile_k = 256, 128  # half as many tiles to open
    epilogue = "cshuffle" if tile_m >= 32 else "direct"
    policy = GemmPolicy("hopper-decoding", epilogue, tile_m, tile_n, tile_k, warps, 2, **settled)
    fitting = layouts.stages_that_fit(product, policy, gpu, blocks)
    policy = replace(policy, stages=max(2, min(fitting, _MOST_STAGES)))
    if tile_m > 128 or (product.grouped and product.row_groups is None):
        return policy
    return _split(policy, product, gpu)


def _needs_partial_sums(product: Product) -> bool:
    """An fp32 result would show that each weight was rounded."""
    may_round = layouts.can_scale_weights(product) and product.out.buffer.dtype != torch.float32
    return product.widened is not None or (product.k_block is not None and not may_round)


def _split(policy: GemmPolicy, product: Product, gpu: Gpu) -> GemmPolicy:
    """Where tiles are too few to give every SM its consumers, share K among blocks."""
    tiles = product.tiles(1 if product.row_groups else policy.tile_m, policy.tile_n)
    slots = layouts.budget(product, policy, gpu).blocks * gpu.processors
    splits = 1
    while 2 * splits * tiles <= slots and product.k // (2 * splits) >= _SHORTEST_SPLIT and splits < 8:
        splits *= 2
    return replace(policy, split_k=splits)
