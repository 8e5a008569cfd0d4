"""The backward pass's Policy and launches: a sort, two dgrads, a sum over each token's routes, two wgrads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tilework.moe.backward import products
from tilework.moe.backward.frozen import frozen_launches
from tilework.moe.backward.kernel import LayoutWithEnds, route_weights_kernel, write_with_ends
from tilework.moe.backward.problem import BackwardProblem
from tilework.moe.factors import converting_launches, copying_launches
from tilework.moe.plan import combine_launch
from tilework.ops.gemm.common.packing import slice_width
from tilework.ops.gemm.defaults import choose_gemm_policy, tile_height
from tilework.ops.gemm.outer import choose_outer_policy
from tilework.ops.gemm.plan import extended, product_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.ops.sorting.defaults import choose_sorting_policy
from tilework.ops.sorting.plan import compact_layout, counting_launches, placing_launches
from tilework.ops.sorting.policy import SortingPolicy
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import ceil_div
from tilework.tile.window import matrix

_ROUTES_IN_BLOCK = 128  # of the routing weights' sum: one a thread


@dataclass(frozen=True)
class BackwardPolicy(Policy):
    """The dgrads share one table of tiles, and so one tile_m. Thin products are left to the GEMM's rules."""

    sorting: SortingPolicy
    down_dgrad: GemmPolicy
    gate_up_dgrad: GemmPolicy
    down_wgrad: GemmPolicy | None
    gate_up_wgrad: GemmPolicy | None

    def check(self) -> None:
        if self.down_dgrad.tile_m != self.gate_up_dgrad.tile_m:
            raise ValueError("The dgrads share one table of tiles; give them the same tile_m.")


def choose_backward_policy(problem: BackwardProblem, gpu: Gpu) -> BackwardPolicy:
    sort, dgrads = problem.sort, (products.down_dgrad(problem), products.gate_up_dgrad(problem))
    tile_m = min(tile_height(each, gpu, sort.routes, sort.experts, problem.x.shape[0]) for each in dgrads)
    first, second = (_tiles(each, tile_m, gpu) for each in dgrads)
    down, gate_up = (
        choose_outer_policy(each.wgrad(), gpu) if problem.wants(each.name) else None
        for each in products.stages(problem)
    )
    return BackwardPolicy(choose_sorting_policy(sort, gpu), first, second, down, gate_up)


def _tiles(product: Product, tile_m: int, gpu: Gpu, any_a: bool = False) -> GemmPolicy:
    if product.ranges:
        return choose_outer_policy(product, gpu)
    return replace(choose_gemm_policy(product, gpu, tile_m, any_a=any_a), overlap=False)


def backward_launches(problem: BackwardProblem, policy: BackwardPolicy, gpu: Gpu) -> Iterator[Launch]:
    sort, tile_m, (down, gate_up) = problem.sort, policy.down_dgrad.tile_m, products.stages(problem)
    layout = LayoutWithEnds(products.ends_of(problem), compact_layout(sort, sort.experts, tile_m))

    def thin(*some: Product) -> Iterator[Launch]:
        for each in some:
            yield from product_launches(each, _tiles(each, tile_m, gpu, any_a=True), gpu)

    def dgrad(stage: products.Stage, product: Product, tiles: GemmPolicy) -> Iterator[Launch]:
        product = extended(product, tiles)
        yield from thin(*product.earlier)
        if stage.projection.weight.is_quantized and product.k:
            launches = frozen_launches(product, stage.projection, layout.ends, tiles, gpu)
        else:
            launches = product_launches(product, tiles, gpu)
        # A sink's FMAs depend on which gradients are wanted, and so would each one's last bits. Hopper's
        # keeps them, since its tensor cores wait for every instruction of the epilogue.
        contracts = product.sink is None or tiles.pipeline == "hopper"
        yield from (replace(each, contracts=contracts) for each in launches)

    yield from converting_launches(problem.experts, problem.x.dtype)
    yield from counting_launches(sort, policy.sorting, gpu)
    yield from placing_launches(sort, policy.sorting, gpu, layout, write_with_ends)
    dots = _dots(problem, policy.down_dgrad)
    has_slabs = products.has_slabs(problem)
    if products.goes_past_down(problem) or not (has_slabs or problem.wanted == "down_bias"):
        yield from dgrad(down, products.down_dgrad(problem, dots), policy.down_dgrad)
    if dots is not None:
        yield from _route_weights(problem, dots, layout.compact.rows, gpu)
    if problem.wants("x"):
        yield from dgrad(gate_up, product := products.gate_up_dgrad(problem), policy.gate_up_dgrad)
        rows, out = product.out.buffer.permute(1, 2), problem.gradients["x"]
        yield combine_launch(rows, layout.compact.rows, sort.routes, out, problem.ids.shape[1], gpu)
    # In this order, since each weight's gradient lends its memory to rows that the steps before it use.
    for stage, tiles, follows_dgrad in (
        (gate_up, policy.gate_up_wgrad, problem.wants("x")),
        (down, policy.down_wgrad, products.goes_past_down(problem)),
    ):
        yield from thin(*stage.thin_products(follows_dgrad))
        if stage is down and has_slabs:
            for activations, wgrad in products.slabs(problem):
                yield from dgrad(down, activations, _tiles(activations, tile_m, gpu))
                yield from product_launches(wgrad, tiles or _tiles(wgrad, tile_m, gpu), gpu)
        elif problem.wants(stage.name):
            yield from product_launches(stage.wgrad(), tiles or _tiles(stage.wgrad(), tile_m, gpu), gpu)
    yield from copying_launches("lay out the gradients", problem.copies)


def _dots(problem: BackwardProblem, tiles: GemmPolicy) -> Buffer | None:
    product = products.down_dgrad(problem)
    slices = ceil_div(product.columns, slice_width(product, tiles))
    return Buffer.dense("dots", (slices, product.rows), torch.float32) if problem.wants("weights") else None


def _route_weights(problem: BackwardProblem, dots: Buffer, rows: Buffer, gpu: Gpu) -> Iterator[Launch]:
    routes, by_expert = problem.sort.routes, None
    if bias := problem.experts.down.bias:
        product = products.through_bias(problem, bias)
        yield from product_launches(product, replace(choose_gemm_policy(product, gpu), overlap=False), gpu)
        by_expert = matrix(product.out.buffer.permute(1, 2))
    arguments = {
        "dots": dots,
        "slices": Varying(dots.shape[0]),
        "sorted_rows": rows,
        "ids": matrix(problem.ids),
        "through_bias": by_expert,
        "out": problem.gradients["weights"],
        "routes": Varying(routes),
        "K": problem.ids.shape[1],
        "ROUTES": _ROUTES_IN_BLOCK,
    }
    yield Launch("routing weights", route_weights_kernel, ceil_div(routes, _ROUTES_IN_BLOCK), arguments)
