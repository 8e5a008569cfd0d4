"""dgrad through quantised experts: `rows @ weight[expert]`, for the weights that the codes stand for.

Its K is the weight's outputs, along which no format packs and no scale can wait for an epilogue.
So a few experts at a time are expanded to floats, which the ordinary pipelines multiply.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
import triton
import triton.language as tl

from tilework.formats import Packed
from tilework.moe.weights import Projection
from tilework.ops.gemm.common.arguments import Extent, Factors, Fusion, Tile, Tiling, Window
from tilework.ops.gemm.common.fusion import fetch, finish
from tilework.ops.gemm.common.groups import table_launches
from tilework.ops.gemm.common.packing import packed_product
from tilework.ops.gemm.common.steps import block_scales, load_b, step_range
from tilework.ops.gemm.plan import product_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product, Term
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.sizes import CPU_PIECE, ceil_div, clamp, power_of_two
from tilework.tile.window import Matrix, addresses, matrix

# Of expanded weights, unless one expert's are more. Each slice's product ends in a partial wave, so fewer
# would leave more SMs idle.
SLICE_BYTES = 2**28
_TILE, _LONGEST_STEP = 4096, 128  # weights that a block expands, 32 a thread, and the inputs among them


@triton.jit
def expand_kernel(
    factors: Factors, extent: Extent, fusion: Fusion, smooth: Matrix, order: Matrix, tiling: Tiling
) -> None:
    """A block decodes one step of one tile of b, as a product would, and stores it in a's place."""
    steps = tl.cdiv(factors.depth, tiling.depth)
    if factors.ragged_block > 0:
        steps = tl.cdiv(factors.depth, factors.ragged_block) * tl.cdiv(factors.ragged_block, tiling.depth)
    step, index, across = (
        tl.program_id(0) % steps,
        tl.program_id(0) // steps,
        tl.cdiv(extent.columns, tiling.width),
    )
    tile = Tile(index // across, 0, 0, index % across * tiling.width, 0, 0, 0)
    outputs = tile.first_column + tl.arange(0, tiling.width)[None, :]
    live = outputs < extent.columns
    window = Window(tile.group, 0, 0, live, outputs, live)
    weights = load_b(factors, extent, tile, step, tiling).to(tl.float32)
    weights *= block_scales(factors, extent, tile, window, step, tiling)

    first, end = step_range(factors, step, tiling)
    inputs = first + tl.arange(0, tiling.depth)[:, None]
    exists = inputs < end
    if factors.ragged_block % factors.codes_in_byte:  # as in `load_a`: the step starts with a whole byte
        inputs -= first % 2
        exists = (inputs < end) & (inputs >= first - first % factors.ragged_block)
    if smooth is not None:
        weights *= tl.load(addresses(smooth, tile.group, inputs), exists, other=0.0).to(tl.float32)
    if order is not None:
        inputs = tl.load(addresses(order, tile.group, inputs), exists, other=0)
        exists &= (inputs >= 0) & (inputs < factors.depth)  # it can be overwritten after it was checked
    weights = finish(fusion, window, (weights,), fetch(fusion, window))
    targets = addresses(fusion.out, tile.group.to(tl.int64) * extent.columns + outputs, inputs)
    tl.store(targets, weights, live & exists)


def _expanding(projection: Projection, expanded: Buffer, gpu: Gpu) -> Launch:
    weight, _, smooth, order, _ = projection
    experts, outputs, inputs = expanded.shape
    stacked = Term.of(expanded.view((experts * outputs, inputs), expanded.strides[1:]))
    product = Product("expand", 1, stacked, weight.codes, stacked, grouped=True).times(_weight_only(weight))
    step = clamp(power_of_two(product.k_block or inputs), 64 if product.planes > 1 else 32, _LONGEST_STEP)
    tiles = GemmPolicy("pointer", "direct", 16, _TILE // step, step, 4, 1)
    arguments, _, _ = packed_product(product, tiles, gpu)
    block = arguments["factors"].ragged_block or inputs
    arguments |= {
        "extent": Extent(1, outputs, 1),
        "smooth": smooth and matrix(smooth.expand(experts, inputs)),
        "order": order and matrix(order),
    }
    blocks = experts * ceil_div(outputs, tiles.tile_n) * ceil_div(inputs, block) * ceil_div(block, step)
    return Launch("expand", expand_kernel, blocks, arguments)


def _weight_only(weight: Packed) -> Packed:
    """Rounding the inputs is taken to have a derivative of one."""
    if weight.inputs is None:
        return weight
    return weight._replace(inputs=None, group_size=weight.inputs_in_group or weight.group_size)


def _some(projection: Projection, first: int, count: int) -> Projection:
    weight, _, smooth, order, _ = projection
    smooth = smooth.select(first, count) if smooth and projection.smooths_by_expert else smooth
    return Projection(
        weight.map(lambda part: part.select(first, count)), None, smooth, order and order.select(first, count)
    )


def frozen_launches(
    product: Product, projection: Projection, ends: Buffer, policy: GemmPolicy, gpu: Gpu
) -> Iterator[Launch]:
    """`product.b` stands for all experts' expanded weights. The table lists all tiles, before and after."""
    experts, expert_bytes = product.groups, product.b.select(0).nbytes
    slices = ceil_div(experts, max(SLICE_BYTES // max(expert_bytes, 1), 1))
    for first in range(0, experts, at_once := ceil_div(experts, slices)):
        some = replace(product, b=product.b.select(0, min(at_once, experts - first)))
        if product.extension:
            more = product.extension
            some = replace(some, extension=replace(more, b=more.b.select(first, some.groups)))
        yield _expanding(_some(projection, first, some.groups), some.b, gpu)
        if slices > 1:
            yield from table_launches(some, ends, policy.tile_m, gpu, first)
        yield from product_launches(some, policy, gpu)
    if slices > 1:
        yield from table_launches(product, ends, policy.tile_m, gpu, 0)


def through_frozen_on_cpu(rows: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
    """In float32."""
    weight, _, smooth, order, _ = projection
    own, (_, outputs, inputs) = weight.select(expert), weight.shape
    total, step = torch.zeros(len(rows), inputs, dtype=torch.float32), max(1, CPU_PIECE // max(inputs, 1))
    for some in (slice(first, first + step) for first in range(0, outputs, step)):
        total.addmm_(rows[:, some].float(), own.kind.decode(own, torch.float32, some))
    if smooth is not None:
        total *= smooth[expert] if projection.smooths_by_expert else smooth
    return total if order is None else torch.zeros_like(total).index_copy_(1, order[expert].long(), total)
