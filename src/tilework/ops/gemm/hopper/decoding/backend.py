"""What the decoding pipeline can run, its tiles and its launch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from triton.experimental import gluon

from tilework.ops.gemm.common import tensor_maps
from tilework.ops.gemm.common.arguments import LONGEST_FP8_SUM
from tilework.ops.gemm.common.packing import operand_of, packed_product, wrapped_store
from tilework.ops.gemm.common.tensor_maps import is_column_major, is_mappable
from tilework.ops.gemm.hopper.decoding.arguments import PAIRED, UNIT
from tilework.ops.gemm.hopper.decoding.defaults import PIPELINE, TRIALS, choose, tallest
from tilework.ops.gemm.hopper.decoding.epilogue import cshuffle_store, direct_store
from tilework.ops.gemm.hopper.decoding.kernel import decoding_kernel
from tilework.ops.gemm.hopper.decoding.layouts import b_by_pairs, budget, layouts, stages_that_fit, summed_k
from tilework.ops.gemm.hopper.decoding.split import merge_kernel
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product, Term
from tilework.runtime.buffer import VECTOR_BYTES, Buffer, dtype_name
from tilework.runtime.counts import least
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.sizes import ceil_div

__all__ = ["PIPELINE", "TRIALS", "choose", "tallest"]

_STORES = {"direct": direct_store, "cshuffle": cshuffle_store}
_USERS_STORE = """(result, fusion, own, extent, tile, PLACE: tl.constexpr):
    store(result, fusion, own)
"""


def add_epilogue(name: str, store: Any) -> None:
    _STORES[name] = gluon.jit(wrapped_store(name, _USERS_STORE, store=store))


def why_not(product: Product) -> str | None:
    a, decode = product.a.buffer, product.decode
    if decode is None:
        return "b has nothing to decode"
    if decode.codes_in_byte > 1 and a.dtype not in dict(decode.fragments):
        return f"it does not decode this format to {dtype_name(a.dtype)}"
    if product.b.shape[2] % (2 * PAIRED.value):
        return "the columns of b are not a multiple of 16"
    is_aligned = is_mappable(tensor_maps.a_in_memory_order(product)) and is_mappable(b_by_pairs(product))
    if is_column_major(a) or not is_aligned or product.k * a.dtype.itemsize % VECTOR_BYTES:
        return "the rows of a and of the weight are not all contiguous and on 16-byte boundaries"
    if (block := product.k_block) and (block < 32 or block & block - 1):
        return f"groups of {block} are no power of two from 32"
    return None


def check(policy: GemmPolicy, product: Product | None, gpu: Gpu | None) -> None:
    units = policy.tile_n // (16 * policy.warps)
    if policy.warps not in (4, 8) or units not in (1, 2) or policy.tile_m > 144 or policy.atomic:
        raise ValueError(
            "The hopper-decoding pipeline needs warps=4 or 8 (one or two consumers), a tile_n of 64 or 128 "
            "for each, tile_m <= 144 and atomic=False."
        )
    if policy.tile_m == 144 and (policy.split_k > 1 or (product and summed_k(product, policy))):
        raise ValueError("policy has tile_m=144, which takes no split-K and no partial sums; use 128.")
    longest = LONGEST_FP8_SUM.value if product and product.widened else 512
    if not 64 <= policy.tile_k <= longest or policy.stages < 2:
        raise ValueError(f"The hopper-decoding pipeline needs tile_k from 64 to {longest} and stages >= 2.")
    if product and gpu and policy.stages > (most := stages_that_fit(product, policy, gpu, 1)):
        raise ValueError(
            f"policy has stages={policy.stages}, but the shared memory of {gpu.name} holds {most}."
        )


def launches(product: Product, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    policy = replace(policy, split_k=min(policy.split_k, ceil_div(product.k, policy.tile_k)))
    arguments, tiles, notes = packed_product(product, policy, gpu)
    # Unlike a portable step, one here may span several groups of scales.
    arguments["factors"] = arguments["factors"]._replace(
        ragged_block=0, whole_steps=product.k % policy.tile_k == 0
    )
    partials, store = None, {"STORE": _STORES[policy.epilogue]}
    if policy.split_k > 1:
        shape = policy.split_k, product.rows, ceil_div(product.b.shape[2], policy.tile_n) * policy.tile_n
        partials = operand_of(Term(Buffer.dense(f"partial sums of {product.name}", shape, torch.float32)))
    shares = budget(product, policy, gpu)
    arguments |= layouts(product, policy, shares) | store | {"partials": partials}
    blocks = least(tiles * policy.split_k, shares.blocks * gpu.processors)
    notes["blocks"] = f"{shares.blocks} on each SM, which stay there"
    if product.k_block and not summed_k(product, policy):
        notes["scales"] = "each is rounded to bf16, and so is its product with each code"
    launched: dict[str, Any] = {"overlap": policy.overlap, "notes": notes, "registers": shares.registers}
    yield Launch(product.name, decoding_kernel, blocks, arguments, **launched)
    if partials:
        by_unit = replace(policy, tile_n=UNIT.value, warps=4, band=1, split_k=1)
        arguments, units, _ = packed_product(product, by_unit, gpu)
        arguments |= store | {"partials": partials, "SPLITS": policy.split_k}
        yield Launch(f"merge {product.name}", merge_kernel, units, arguments, overlap=policy.overlap)
