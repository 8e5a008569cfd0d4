"""The decoding pipeline's tiles."""

from dataclasses import replace
from typing import Any

from tilework.ops.gemm.hopper.decoding.layouts import stage_bytes
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.runtime.gpu import Gpu


def choose(product: Product, gpu: Gpu, tile_m: int, **settled: Any) -> GemmPolicy | None:
    tile_n, tile_k = (128, 256) if tile_m <= 16 else (256, 128)
    epilogue = "cshuffle" if tile_m >= 32 else "direct"
    policy = GemmPolicy("decoding", epilogue, tile_m, tile_n, tile_k, 8, 4, **settled)
    return replace(policy, stages=min(4, (gpu.shared_bytes - 10000) // stage_bytes(product, policy)))
