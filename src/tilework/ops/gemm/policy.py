"""With which pipeline, epilogue and tiles a product runs."""

import math
from dataclasses import dataclass

import torch

from tilework.ops.gemm.product import Product
from tilework.ops.gemm.tensor_maps import b_by_halves, is_mappable
from tilework.runtime.checks import check_choice, check_power_of_two, check_range, check_type
from tilework.runtime.gpu import Gpu
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import ceil_div, clamp, power_of_two


@dataclass(frozen=True)
class GemmPolicy(Policy):
    pipeline: str  # "pointer", "swapped", "tma" or "hopper"
    epilogue: str  # "direct" or "cshuffle"
    tile_m: int
    tile_n: int  # columns of b, so twice a gated product's columns of out
    tile_k: int
    warps: int
    stages: int
    band: int = 1  # row tiles that are swept across the columns together
    split_k: int = 1
    atomic: bool = False  # split-K adds into the output in any order, instead of merging in a second launch
    overlap: bool = False  # start while the previous kernel drains

    def check(self) -> None:
        check_choice("pipeline", self.pipeline, ("pointer", "swapped", "tma", "hopper"))
        check_choice("epilogue", self.epilogue, ("direct", "cshuffle"))
        check_power_of_two("tile_m", self.tile_m, 16, 256)
        check_power_of_two("tile_n", self.tile_n, 16, 256)
        check_power_of_two("tile_k", self.tile_k, 16, 1024)
        check_power_of_two("warps", self.warps, 1, 16)
        for name, highest in (("stages", 16), ("band", 1024), ("split_k", 256)):
            check_type(name, getattr(self, name), int)
            check_range(name, getattr(self, name), 1, highest)


def tile_height(rows: int, groups: int, dtype: torch.dtype, most: int | None = None) -> int:
    """Tall enough that nearly every group fits one tile, and so has its b read once."""
    mean = rows / max(groups, 1)
    crowded = rows if groups == 1 else math.ceil(mean + 2 * math.sqrt(mean))
    return clamp(power_of_two(min(crowded, most or rows)), 16, 64 if dtype == torch.float32 else 128)


def choose_gemm_policy(product: Product, gpu: Gpu, tile_m: int | None = None) -> GemmPolicy:
    tile_m = tile_m or tile_height(product.rows, product.groups, product.b.dtype)
    size = product.b.dtype.itemsize
    if product.b.dtype == torch.float32:
        pipeline, tile_n, k_bytes, warps, stages = "pointer", 64, 128, 4, 3
    elif tile_m <= 32:
        pipeline, tile_n, k_bytes, warps, stages = "swapped", 64, 256, 4, 4
    elif tile_m == 64:
        pipeline, tile_n, k_bytes, warps, stages = "pointer", 128, 128, 4, 4
    else:
        pipeline, tile_n, k_bytes, warps, stages = "pointer", 256, 128, 8, 4
    if tile_m >= 64 and gpu.has_tma and size < 4 and is_mappable(b_by_halves(product)):
        pipeline = "tma"
    tile_n = min(tile_n, max(32, power_of_two(product.columns * product.parts)))
    tile_k = min(k_bytes // size, max(32, power_of_two(product.depth)))
    while stages > 2 and stages * (tile_m + tile_n) * tile_k * size > gpu.shared_bytes:
        stages -= 1
    while stages * (tile_m + tile_n) * tile_k * size > gpu.shared_bytes:
        tile_n //= 2
    band = 8 if ceil_div(product.rows, product.groups * tile_m) > 1 else 1
    overlap = gpu.overlaps_launches and tile_m <= 32
    return GemmPolicy(pipeline, "direct", tile_m, tile_n, tile_k, warps, stages, band, overlap=overlap)
