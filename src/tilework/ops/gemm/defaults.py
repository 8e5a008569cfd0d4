"""The rules that hold for every back end: the tile's height, the order of tiles, and PDL.

These, and each back end's own unless it says otherwise, were measured on an H100, with `tools/sweep_*.py`.
"""

import math

import torch

from tilework.ops.gemm.backends import BACKENDS
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.counts import least
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import clamp, power_of_two


def tile_height(product: Product, gpu: Gpu, rows: int, groups: int, most: int | None = None) -> int:
    """Tall enough that nearly every group fits one tile, and so has its b read once."""
    mean = rows / max(groups, 1)
    crowded = rows if groups == 1 else math.ceil(mean + 2 * mean**0.5)  # two standard deviations up
    tallest = max(backend.tallest(product, gpu, mean) for backend in BACKENDS)
    # The N of one mma.sync is 8. The shorter MMA leaves issue slots to a decoder.
    shortest = 8 if product.decode and product.dtype != torch.float32 else 16
    return min(power_of_two(clamp(least(crowded, most or rows), shortest, tallest)), tallest)


def choose_gemm_policy(
    product: Product, gpu: Gpu, tile_m: int | None = None, fast_sums: bool = False, any_a: bool = False
) -> GemmPolicy:
    """With `any_a`, the choice does not depend on a's strides, which only the last back end ignores."""
    tile_m = tile_m or tile_height(product, gpu, product.rows, product.groups)
    # Bands keep a wave's share of b in L2. With few columns, a wave covers several row tiles without them.
    is_narrow = product.grouped and not product.decode and product.b.shape[2] <= 2048
    settled = {
        "band": 8 if product.rows > max(product.groups, 1) * tile_m and not is_narrow else 1,
        # PDL saves a microsecond or two, which only a short kernel feels. It slowed long ones.
        "overlap": gpu.overlaps_launches and (tile_m <= 32 or product.has_few_rows),
        # Promoting fp8 sums to fp32 is free in smaller tiles, so those always do it.
        "fast_sums": fast_sums and product.is_fp8 and tile_m == 128,
    }
    backends = BACKENDS[-1:] if any_a else BACKENDS
    return next(filter(None, (backend.choose(product, gpu, tile_m, **settled) for backend in backends)))
