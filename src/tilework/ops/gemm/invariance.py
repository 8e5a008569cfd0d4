"""Policies under which a row's bits do not depend on the other rows, or on their number.

wgmma adds a row's products in the order of K, and rounds alike whatever the tile's shape and whichever
factor is its A. So on Hopper a product can have the tiles that suit its batch, if they all use wgmma, split
no K, and promote fp8 sums at the same places. Anywhere else it keeps one set of tiles for every batch.
"""

from dataclasses import replace

import torch

from tilework.ops.gemm.common.arguments import LONGEST_FP8_SUM
from tilework.ops.gemm.defaults import choose_gemm_policy
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import power_of_two

# One set of tiles is this batch's, between the best for decoding and for prefill.
_FIXED_HEIGHT, _FIXED_ROWS = 64, 1024
_WGMMA_M = 64
_FP8_STEP = 128  # the K after which the hopper pipeline promotes


def rounds_alike_in_any_tiles(product: Product, gpu: Gpu) -> bool:
    """Its kernels must also be compiled without contraction, which the compiler applies as it likes."""
    return gpu.is_hopper and product.dtype != torch.float32 and product.decode is None


def fixed_policy(product: Product, gpu: Gpu) -> GemmPolicy:
    return choose_gemm_policy(replace(product, rows=_FIXED_ROWS), gpu, _FIXED_HEIGHT, any_a=True)


def made_invariant(policy: GemmPolicy, product: Product) -> GemmPolicy:
    """The nearest to `policy`, for a product that `rounds_alike_in_any_tiles`."""
    policy = replace(policy, tile_n=max(policy.tile_n, _WGMMA_M), warps=max(policy.warps, 4), split_k=1)
    if policy.pipeline == "hopper" or not (product.is_fp8 or product.k_block):
        return policy
    is_one_sum = product.k <= LONGEST_FP8_SUM.value and not product.k_block
    tile_k = max(power_of_two(product.k), _FP8_STEP) if is_one_sum else _FP8_STEP
    # As many bytes stay in flight.
    return replace(policy, tile_k=tile_k, stages=max(2, (policy.stages - 1) * policy.tile_k // tile_k + 1))
