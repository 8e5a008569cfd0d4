"""The Hopper back end: what it can run, its tiles and its launch. `policy.Backend` describes these names."""

from collections.abc import Iterator
from typing import Any

import torch
from triton.experimental import gluon

from tilework.ops.gemm.common import tensor_maps
from tilework.ops.gemm.common.packing import packed_product, wrapped_store
from tilework.ops.gemm.common.tensor_maps import is_column_major, is_mappable
from tilework.ops.gemm.hopper.arguments import PROMOTED_COLUMNS
from tilework.ops.gemm.hopper.decoding import backend as decoding
from tilework.ops.gemm.hopper.epilogue import cshuffle_store, direct_store, quantizing_store
from tilework.ops.gemm.hopper.kernel import hopper_kernel
from tilework.ops.gemm.hopper.layouts import layouts
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.ops.quant.problem import Quantization
from tilework.runtime.buffer import VECTOR_BYTES
from tilework.runtime.counts import least
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch

PIPELINES = {
    "hopper": "a producer keeps loading by TMA while two consumers run wgmma and finish tiles",
    decoding.PIPELINE: "a producer loads codes by TMA, and consumers decode them while their wgmma runs",
}
WIDEST_PROMOTED = 256
_STEP_BYTES = 128  # of K: the span of the widest swizzle
_STAGES = {128: 6, 256: 4}  # by tile_n, as many as fit
TRIALS: list[tuple] = [("hopper", "cshuffle", 128, n, _STEP_BYTES, 8, s) for n, s in _STAGES.items()]
TRIALS += decoding.TRIALS

_STORES = {"direct": direct_store, "cshuffle": cshuffle_store}
_USERS_STORE = """(result, fusion, tile, own, wide, column, slot, out_map, staging):
    store(result, fusion, own)
"""


def add_epilogue(name: str, store: Any) -> None:
    _STORES[name] = gluon.jit(wrapped_store(name, _USERS_STORE, store=store))
    decoding.add_epilogue(name, store)


def scatters(policy: GemmPolicy) -> bool:
    """A TMA store cannot scatter rows, and a tall tile's epilogue would wait for each row's route."""
    return policy.tile_m <= 32


def tallest(product: Product, gpu: Gpu, mean: float) -> int:
    if not why_not(product, decoding.PIPELINE, gpu):
        return decoding.tallest(product, mean)
    return 0 if why_not(product, "hopper", gpu) or not _wins(product, gpu) else 128


def quantizes(product: Product, policy: GemmPolicy, work: Quantization) -> bool:
    """A slice of 8-bit codes is 128 columns wide, and as floats must fit a consumer's two slots."""
    if (policy.pipeline, policy.epilogue, work.group_size, work.x.dtype.itemsize) != (
        "hopper",
        "cshuffle",
        128,
        2,
    ):
        return False
    return product.columns % 128 == 0 and policy.tile_n >= 128 * product.parts


def extends(product: Product, policy: GemmPolicy, more: Product) -> bool:
    """Its steps use the same stages, so its factors must lie as the product's do."""
    views = tensor_maps.a_in_memory_order(more), tensor_maps.b_in_memory_order(more)
    lies_alike = is_column_major(more.b) == is_column_major(product.b) and not is_column_major(
        product.a.buffer
    )
    is_plain = policy.pipeline == "hopper" and more.dtype == product.dtype and not product.scales
    return is_plain and lies_alike and all(map(is_mappable, views))


def why_not(product: Product, pipeline: str, gpu: Gpu) -> str | None:
    a, b = product.a.buffer, product.b
    if not gpu.is_hopper:
        return f"{gpu.name} is not a Hopper GPU"
    if product.dtype == torch.float32:
        return "it does not multiply float32"
    if pipeline == decoding.PIPELINE:
        return decoding.why_not(product)
    if product.decode:
        return "it does not decode weights"
    if product.k_block and not _has_whole_blocks(product):
        return "it takes group and block scales only in fp8, and in whole blocks of 128 x 128"
    views = tensor_maps.a_in_memory_order(product), tensor_maps.b_in_memory_order(product)
    if not all(map(is_mappable, views)):
        return "the rows or columns of a and b are not all contiguous and on 16-byte boundaries"
    if product.ranges and not _has_whole_vectors(product):
        return "a weight's gradient needs rows of whole 16-byte vectors"
    if product.dtype.itemsize == 1 and (is_column_major(a) or not is_column_major(b)):
        return "in 8 bits it needs a row-major a and a column-major b"
    # A TMA box starts on 16 bytes, and cp.async copies gathered rows 16 bytes at a time.
    if product.grouped and is_column_major(a):
        return "a grouped product needs a row-major a"
    if product.pairing == "halves" and not is_column_major(b) and product.columns % 8:
        return "the second half of b does not start on a 16-byte boundary"
    if product.a.gather is not None and product.k_bytes % VECTOR_BYTES:
        return "gathered rows are not a multiple of 16 bytes long"
    return None


def _has_whole_vectors(product: Product) -> bool:
    are_rows = is_column_major(product.a.buffer) and not is_column_major(product.b)
    return are_rows and product.rows_in_a % 8 == product.columns % 8 == 0


def _has_whole_blocks(product: Product) -> bool:
    """Whether one of b's scales serves each step's sum of 128 columns."""
    steps_fit = all(each.k % _STEP_BYTES == 0 for each in (product.a_blocks, product.b_blocks) if each)
    up = product.columns if product.pairing == "halves" else 0
    edges = (product.b_blocks.columns, up) if product.b_blocks else ()
    return product.is_fp8 and steps_fit and all(each % PROMOTED_COLUMNS.value == 0 for each in edges)


def check(policy: GemmPolicy, product: Product | None = None, gpu: Gpu | None = None) -> None:
    if policy.pipeline == decoding.PIPELINE:
        return decoding.check(policy, product, gpu)
    if (policy.tile_m, policy.warps, policy.split_k) != (128, 8, 1):
        raise ValueError("The hopper pipeline needs tile_m=128, warps=8 (its two consumers) and split_k=1.")
    if product is None:
        return
    # A gate and its up have different scales, so must be in different sums.
    tile_n = 256 if product.pairing == "halves" and product.b_blocks else 128
    tile_k = _STEP_BYTES // product.dtype.itemsize
    if policy.tile_n < tile_n or policy.tile_k != tile_k or policy.stages < 2:
        raise ValueError(f"The hopper pipeline needs tile_n >= {tile_n}, tile_k={tile_k} and stages >= 2.")


def choose(product: Product, gpu: Gpu, tile_m: int, **settled: Any) -> GemmPolicy | None:
    if not why_not(product, decoding.PIPELINE, gpu):
        return decoding.choose(product, gpu, tile_m, **settled)
    if tile_m != 128 or why_not(product, "hopper", gpu) or not _wins(product, gpu):
        return None
    # Narrow tiles allow more stages, which pays if the product is memory-bound or K is only a few steps.
    # Triton has no int8 wgmma of 256 columns, so wide int8 tiles gain too little when b is narrow.
    is_slim_int8 = product.grouped and product.dtype == torch.int8 and product.b.shape[2] <= 512
    tile_n = 128 if product.k_bytes <= 512 or product.has_few_rows or is_slim_int8 else 256
    if product.ranges and product.columns <= 128:
        tile_n = 128
    if product.k_block and product.parts == 2:
        tile_n = 256  # which makes a whole group of the result
    tile_k = _STEP_BYTES // product.dtype.itemsize
    return GemmPolicy("hopper", "cshuffle", tile_m, tile_n, tile_k, 8, _STAGES[tile_n], **settled)


def _wins(product: Product, gpu: Gpu) -> bool:
    """A persistent block overlaps the next tile's loads with an epilogue, so it needs many full tiles."""
    if product.tiles(128, 256) < 3 * gpu.processors // 4:
        return False
    if product.ranges:  # an adapter's or a bias's gradient would fill little of a tile
        return min(product.rows_in_a, product.columns) >= 128
    if product.earlier or product.sink:  # it takes an adapter as a step of K, and runs a sink without spills
        return True
    if not product.grouped or product.dtype.itemsize == 1:
        return True
    # In 16 bits, plain Triton is faster where a long K hides the epilogue. Without TMA, it must be longer.
    return product.k_bytes <= (4096 if tensor_maps.tma_can_load_b(product) else 16384)


def launches(product: Product, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    if policy.pipeline == decoding.PIPELINE:
        yield from decoding.launches(product, policy, gpu)
        return
    arguments, tiles, notes = packed_product(product, policy, gpu)
    arguments |= layouts(product, arguments["tiling"], policy)
    arguments["STORE"] = quantizing_store if product.quantized_out else _STORES[policy.epilogue]
    blocks = least(tiles, gpu.processors)
    yield Launch(product.name, hopper_kernel, blocks, arguments, overlap=policy.overlap, notes=notes)
