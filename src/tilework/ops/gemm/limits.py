"""What each pipeline, and atomic split-K, cannot do. Each function gives the reason, or None if it can."""

import torch

from tilework.ops.gemm.product import Product
from tilework.ops.gemm.tensor_maps import (
    a_in_memory_order,
    b_by_halves,
    b_in_memory_order,
    is_column_major,
    is_mappable,
)
from tilework.runtime.buffer import VECTOR_BYTES
from tilework.runtime.gpu import Gpu


def why_not_tma(product: Product, gpu: Gpu) -> str | None:
    if not gpu.has_tma:
        return f"{gpu.name} has no copy engine for tiles"
    if product.depth_ends or not is_mappable(b_by_halves(product)):
        return "b is not column-major with each column on a 16-byte boundary"
    return None


def why_not_hopper(product: Product, gpu: Gpu) -> str | None:
    a, b = product.a.buffer, product.b
    if not gpu.is_hopper:
        return f"{gpu.name} is not a Hopper GPU"
    if b.dtype == torch.float32:
        return "it does not multiply float32"
    if product.scaled_depth:
        return "it takes no group or block scales"
    if not is_mappable(a_in_memory_order(product)) or not is_mappable(b_in_memory_order(product)):
        return "the rows or columns of a and b are not all contiguous and on 16-byte boundaries"
    if b.dtype.itemsize == 1 and (is_column_major(a) or not is_column_major(b)):
        return "in 8 bits it needs a row-major a and a column-major b"
    # The copy engine's boxes start on a vector, and gathered rows are copied in whole vectors.
    if product.grouped and is_column_major(a):
        return "a grouped product needs a row-major a"
    if product.pairing == "halves" and not is_column_major(b) and product.columns % 8:
        return "the second half of b does not start on a 16-byte boundary"
    if product.a.gather is not None and product.depth * a.dtype.itemsize % VECTOR_BYTES:
        return "gathered rows are not a multiple of 16 bytes long"
    return None


def why_not_atomic(product: Product) -> str | None:
    if not product.is_linear or product.biases:
        return "the epilogue is not linear in the accumulator, so it cannot be applied to each partial sum"
    return None
