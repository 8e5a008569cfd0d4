"""The portable back end: what it can run, and its launches. `policy.Backend` describes these names."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import triton

from tilework.ops.gemm.common.arguments import LONGEST_FP8_SUM, Factors, Fusion, Tiling
from tilework.ops.gemm.common.fusion import fetch, finish, unpair
from tilework.ops.gemm.common.groups import clearing_launches
from tilework.ops.gemm.common.packing import operand_of, packed_product, wrapped_store
from tilework.ops.gemm.common.partitioner import open_window
from tilework.ops.gemm.common.tensor_maps import b_by_halves, is_column_major, mappable_out, tma_can_load_b
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.portable import epilogue, pipeline
from tilework.ops.gemm.portable.ahead import ahead_of
from tilework.ops.gemm.portable.defaults import SHORTEST_IN_PLANES, TRIALS, WIDEST_PROMOTED, choose
from tilework.ops.gemm.portable.kernel import gemm_kernel
from tilework.ops.gemm.product import Product, Term
from tilework.ops.quant.problem import Quantization
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, TensorMap
from tilework.runtime.sizes import ceil_div, power_of_two

__all__ = ["TRIALS", "WIDEST_PROMOTED", "choose"]

PIPELINES = {
    "pointer": "cp.async or its like, which takes any strides on any GPU",
    "swapped": "b is the tall operand of the MMA, which suits few rows of a",
    "tma": "TMA fetches b, which saves the registers of its addresses",
}
_STOCK = tuple(PIPELINES)
FUNCTIONS = {name: getattr(pipeline, f"{name}_pipeline") for name in _STOCK}
_EPILOGUES = {"direct": epilogue.direct_epilogue, "cshuffle": epilogue.cshuffle_epilogue}
_USERS_EPILOGUE = """(accumulator, fetched, fusion, extent, tile, out_map, tiling):
    window = open_window(extent, tile, tl.arange(0, tiling.rows), tl.arange(0, tiling.width))
    store(finish(fusion, window, unpair(accumulator, extent), fetch(fusion, window)), fusion, window)
"""


def add_epilogue(name: str, store: Any) -> None:
    called = {"open_window": open_window, "finish": finish, "unpair": unpair, "fetch": fetch}
    _EPILOGUES[name] = triton.jit(wrapped_store(name, _USERS_EPILOGUE, store=store, **called))


def scatters(policy: GemmPolicy) -> bool:
    return True


def tallest(product: Product, gpu: Gpu, mean: float) -> int:
    """With fp32 inputs, or block scales' second accumulator, only one 128-row block would fit an SM."""
    return 64 if product.dtype == torch.float32 or product.k_block else 128


def quantizes(product: Product, policy: GemmPolicy, work: Quantization) -> bool:
    return False


def extends(product: Product, policy: GemmPolicy, more: Product) -> bool:
    return False


def why_not(product: Product, pipeline: str, gpu: Gpu) -> str | None:
    if product.ranges and pipeline != "pointer":
        return "it does not compute a weight's gradient"
    if pipeline == "tma" and not gpu.has_tma:
        return f"{gpu.name} has no TMA"
    if pipeline == "tma" and not tma_can_load_b(product):
        return "b is not column-major with each column, and each group of its scales, on a 16-byte boundary"
    return None


def check(policy: GemmPolicy, product: Product | None = None, gpu: Gpu | None = None) -> None:
    shortest = 32 // product.dtype.itemsize if product else 0  # the K of one MMA
    if product and product.codes_in_byte > 1:
        # With a tile_k of 16, Triton 3.6's kernels gave wrong sums of 4-bit codes on an H100.
        shortest = 32
    if product and product.planes > 1:
        shortest = SHORTEST_IN_PLANES
    if product and (policy.tile_k < shortest or (policy.pipeline == "tma" and policy.tile_k > 256)):
        raise ValueError(f"policy has tile_k={policy.tile_k}; use from {shortest} to 256.")


def launches(product: Product, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    # Each step's sum is scaled, or moved to fp32, before the next step begins.
    longest = LONGEST_FP8_SUM.value if product.is_fp8 and not policy.fast_sums else policy.tile_k
    in_block = max(power_of_two(product.k_block or longest), 16 * product.codes_in_byte)
    policy = replace(policy, tile_k=min(policy.tile_k, longest, in_block))
    arguments, tiles, notes = packed_product(product, policy, gpu)
    if arguments["factors"].ragged_block and policy.pipeline not in _STOCK:  # a user's may assume equal steps
        raise ValueError(f"Groups of {product.k_block} are no whole number of steps; use a stock pipeline.")
    fusion, tiling = arguments["fusion"], arguments["tiling"]
    arguments |= {
        "fusion": fusion._replace(fetches_first=_fetches_first(fusion, policy)),
        "ahead": ahead_of(product, tiling),
        "b_map": _b_map(product, policy),
        "out_map": _out_map(product, policy, gpu, tiling),
        "PIPELINE": pipeline.outer_pipeline if product.ranges else FUNCTIONS[policy.pipeline],
        "EPILOGUE": epilogue.sink_epilogue if product.sink else _EPILOGUES[policy.epilogue],
    }
    block = policy.warps, _stages(product, policy, gpu), policy.overlap
    whole = Launch(product.name, gemm_kernel, tiles * policy.split_k, arguments, *block, notes)
    if policy.adds_atomically and not product.accumulate:
        yield from clearing_launches(product, gpu)
    yield from [whole] if policy.split_k == 1 or policy.atomic else _split_and_merge(whole, product)


def _stages(product: Product, policy: GemmPolicy, gpu: Gpu) -> int:
    """Where cp.async gathers along K, Triton divides the stages between the routes and their rows."""
    if not (gpu.capability and product.ranges and product.ranges.routes):
        return policy.stages
    factors = product.a.buffer.mT, product.b
    are_vectors = all(each.has_aligned_rows() and each.shape[2] % 8 == 0 for each in factors)
    return 2 * policy.stages - 1 if are_vectors else policy.stages


def _fetches_first(fusion: Fusion, policy: GemmPolicy) -> bool:
    """Whether to load operands before the K loop: a small tile feels their latency, and has registers."""
    are_vectors = all(None in (each.row_stride, each.column_stride) for each in fusion.operands)
    is_plain = policy.epilogue == "direct" and policy.split_k == 1
    return bool(fusion.operands) and are_vectors and is_plain and policy.tile_m <= 64


def _split_and_merge(whole: Launch, product: Product) -> Iterator[Launch]:
    """Deterministic split-K: one launch stores partial sums, and the next adds them and runs the epilogue."""
    tiling = whole.arguments["tiling"]
    shape = (tiling.splits, product.rows, ceil_div(product.columns, tiling.width) * tiling.columns)
    buffer = Buffer.dense(f"partial sums of {product.name}", shape, product.accumulator_dtype)
    partials = operand_of(Term(buffer))
    keep = {"fusion": Fusion(partials), "out_map": None, "EPILOGUE": epilogue.partial_epilogue}
    notes = {**whole.notes, "epilogue": "partial: the accumulator is kept as it is"}
    yield replace(whole, arguments={**whole.arguments, **keep}, notes=notes)
    merge = {
        "factors": Factors(partials, partials, tiling.splits, True),
        "ahead": None,
        "b_map": None,
        "tiling": tiling._replace(splits=1),
        "PIPELINE": pipeline.merge_pipeline,
    }
    name, blocks = f"merge {product.name}", whole.blocks // tiling.splits
    arguments, notes = {**whole.arguments, **merge}, {"epilogue": whole.notes["epilogue"]}
    yield replace(whole, name=name, blocks=blocks, arguments=arguments, stages=1, notes=notes)


def _b_map(product: Product, policy: GemmPolicy) -> TensorMap | None:
    if policy.pipeline != "tma":
        return None
    view = b_by_halves(product)
    halves = view.shape[1]
    return TensorMap(view, (1, halves, policy.tile_n // halves, policy.tile_k // product.k_in_element))


def _out_map(product: Product, policy: GemmPolicy, gpu: Gpu, tiling: Tiling) -> TensorMap | None:
    has_groups = product.grouped or product.ranges  # a TMA store cannot be masked at a group's end
    if policy.epilogue != "cshuffle" or not gpu.has_tma or policy.atomic or has_groups:
        return None
    view, box = mappable_out(product), (tiling.rows, tiling.slice_width)
    return TensorMap(view, box[::-1] if is_column_major(product.out.buffer) else box) if view else None
