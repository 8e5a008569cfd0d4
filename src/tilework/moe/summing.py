"""One token's second product, which also quantises its inputs and sums its routes. That saves two launches.

A block makes a few columns of the output. Its tall operand stacks those columns of each of the token's
experts, and the routes' activations are the MMA's N, which cannot be under 8 anyway. Of the results, it keeps
those where a column meets its own route.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from tilework.moe.problem import LayerProblem
from tilework.moe.products import shared_outputs
from tilework.ops.gemm.common.arguments import LONGEST_FP8_SUM, Extent, Factors, Fusion, Tiling, Window
from tilework.ops.gemm.common.fusion import fetch, finish
from tilework.ops.gemm.common.packing import packed_product
from tilework.ops.gemm.common.steps import decoded, scaled_dot
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product, Term
from tilework.ops.quant.epilogue import codes_of, scale_of
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.sizes import ceil_div, power_of_two
from tilework.tile.bits import magnitude_bits
from tilework.tile.order import await_previous_kernel
from tilework.tile.window import addresses, addresses_in

_MOST_ROUTES = 16


@triton.jit
def summing_kernel(
    factors: Factors,
    extent: Extent,
    fusion: Fusion,
    shared: tl.tuple,
    tiling: Tiling,
    ROUTES: tl.constexpr,
    QUANTIZES: tl.constexpr,
    STEPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`tiling.width` is the columns of out."""
    CODE: tl.constexpr = factors.b.pointer.dtype.element_ty
    places = tl.arange(0, tiling.columns)[:, None]
    routes, columns = places // tiling.width, tl.program_id(0) * tiling.width + places % tiling.width
    # The first product has read the routes, so they and the weights' scales may be read before it ends.
    named = tl.load(extent.row_groups + routes, routes < ROUTES, other=-1)
    exists = (named >= 0) & (named < extent.groups)
    experts, live = tl.where(exists, named, 0).to(tl.int32), exists & (columns < extent.columns)
    window = Window(experts, routes, routes, live, columns, live)
    fetched = fetch(fusion, window)
    await_previous_kernel(OVERLAP)

    rows = tl.arange(0, tiling.rows)[:, None]
    if QUANTIZES and factors.b_blocks.depth == 0:
        largest = tl.zeros((tiling.rows, tiling.depth), tl.int32)
        for step in tl.static_range(STEPS):  # unrolled, so that its loads are in flight together
            values = _activations(factors, rows, step * tiling.depth, ROUTES, tiling).to(tl.float32)
            largest = tl.maximum(largest, magnitude_bits(values))
        of_rows = scale_of(largest, CODE)

    sums = tl.zeros((tiling.columns, tiling.rows), tiling.accumulator)
    for step in range(STEPS):
        first, ks = step * tiling.depth, tl.arange(0, tiling.depth)[None, :]
        inside = live if factors.whole_steps else live & (ks < factors.depth - first)
        weights = (
            addresses_in(factors.b, experts, ks, columns) + tl.cast(first, tl.int64) * factors.b.row_stride
        )
        b = decoded(factors, tl.load(weights, inside, other=0.0))
        a, scales = _activations(factors, rows, first, ROUTES, tiling), None
        if factors.b_blocks.depth > 0:
            block = first // factors.b_blocks.depth, columns // factors.b_blocks.columns
            scales = tl.load(addresses_in(factors.b_blocks, experts, *block), live, other=0.0).to(tl.float32)
            if QUANTIZES:
                of_step = scale_of(magnitude_bits(a.to(tl.float32)), CODE)
                a, scales = codes_of(a.to(tl.float32), of_step, CODE, False), scales * of_step.T
        elif QUANTIZES:
            a = codes_of(a.to(tl.float32), of_rows, CODE, False)
        sums = scaled_dot(b, a.T, sums, factors, scales)

    sums = sums.to(tl.float32)
    if QUANTIZES and factors.b_blocks.depth == 0:
        sums *= of_rows.T
    own = tl.sum(tl.where(routes == rows.T, sums, 0.0), 1, keep_dims=True)
    weighted = tl.where(exists, finish(fusion, window, (own,), fetched).to(tl.float32), 0.0)
    total = tl.sum(weighted.reshape(tiling.columns // tiling.width, tiling.width), 0)
    targets = tl.program_id(0) * tiling.width + tl.arange(0, tiling.width)
    if shared is not None:
        for place in tl.static_range(len(shared)):
            total += tl.load(shared[place] + targets, targets < extent.columns)
    tl.store(addresses(fusion.out, 0, targets), total, targets < extent.columns)


@triton.jit
def _activations(
    factors: Factors, rows: tl.tensor, first: tl.tensor, ROUTES: tl.constexpr, tiling: Tiling
) -> tl.tensor:
    """A skipped route's were never written. They reach only results that are dropped."""
    ks = first + tl.arange(0, tiling.depth)[None, :]
    return tl.load(addresses(factors.a, rows, ks), (rows < ROUTES) & (ks < factors.depth), other=0.0)


def can_sum(problem: LayerProblem, down: Product, policy: GemmPolicy) -> bool:
    is_plain = (policy.pipeline, policy.epilogue, policy.split_k) == ("swapped", "direct", 1)
    if down.earlier or not (is_plain and problem.held and down.k and 0 < problem.slots <= _MOST_ROUTES):
        return False
    step = _step(down, policy)
    # A group of activations is quantised in the step that multiplies it.
    has_whole_steps = down.k_block == step if down.a_blocks else (down.k_block or 0) % step == 0
    return down.k_in_element == 1 and has_whole_steps and step >= 32


def _step(down: Product, policy: GemmPolicy) -> int:
    longest = LONGEST_FP8_SUM.value if down.is_fp8 else policy.tile_k
    return min(policy.tile_k, longest, power_of_two(down.k_block or longest))


def choose(problem: LayerProblem, down: Product, usual: GemmPolicy, gpu: Gpu) -> GemmPolicy | None:
    """None where separate launches are faster."""
    tile_k = min(256 // down.b.dtype.itemsize, max(32, power_of_two(down.k)))
    stages = min(ceil_div(down.k, tile_k) + 1, 4)
    # Each block quantises all of the activations, so there half as many blocks are faster.
    tile_n, warps = (128, 8) if gpu.is_hopper and down.quantization and not down.k_block else (64, 4)
    policy = GemmPolicy(
        "swapped", "direct", usual.tile_m, tile_n, tile_k, warps, stages, overlap=usual.overlap
    )
    is_faster = down.dtype != torch.float32 and down.k_bytes <= 4096
    return policy if is_faster and can_sum(problem, down, policy) else None


def launch(problem: LayerProblem, down: Product, policy: GemmPolicy, gpu: Gpu) -> Launch:
    policy.check_against(down, gpu)
    slots, work = power_of_two(problem.slots), down.quantization
    policy = replace(policy, tile_k=_step(down, policy))
    accumulator = tl.int32 if down.accumulator_dtype == torch.int32 else tl.float32
    down = replace(down, out=Term.of(problem.outputs[0]))
    if work:  # without the launch that would have quantised a, and the scales that it would have made
        scales = down.scales if down.a_blocks else down.scales[1:]
        down = replace(down, a=Term.of(work.x), scales=scales, a_blocks=None)
    arguments, _, _ = packed_product(down, policy, gpu)
    rows, width = max(slots, policy.tile_m if policy.tile_m <= 16 else 16), policy.tile_n // slots
    arguments |= {
        "tiling": arguments["tiling"]._replace(rows=rows, width=width, accumulator=accumulator),
        "shared": tuple(shared_outputs(problem)) or None,
        "ROUTES": problem.slots,
        "QUANTIZES": work is not None,
        "STEPS": ceil_div(down.k, policy.tile_k),
    }
    notes = {"tile": f"{width} columns of {problem.slots} experts x {policy.tile_k}, {policy.stages} stages"}
    block = policy.warps, policy.stages, policy.overlap
    return Launch("down and sum", summing_kernel, ceil_div(down.columns, width), arguments, *block, notes)
