"""The layer's launches: route and sort, two products, and a sum over each token's routes."""

from collections.abc import Iterator

from tilework.moe.kernel import combine_kernel, route_and_sort_kernel
from tilework.moe.policy import MoePolicy
from tilework.moe.problem import LayerProblem, LogitsProblem
from tilework.moe.products import (
    down_product,
    gate_up_product,
    shared_outputs,
    shared_products,
    weighted_routes,
)
from tilework.ops.gemm.defaults import choose_gemm_policy
from tilework.ops.gemm.plan import product_launches
from tilework.ops.routing.plan import routing_arguments, routing_launches, routing_notes
from tilework.ops.sorting.epilogue import CompactLayout, write_compact
from tilework.ops.sorting.plan import compact_layout, counting_launches, placing_launches, sorting_arguments
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.sizes import ceil_div
from tilework.tile.window import matrix


def layer_launches(problem: LayerProblem, policy: MoePolicy, gpu: Gpu) -> Iterator[Launch]:
    layout = compact_layout(problem.sort, problem.experts, policy.gate_up.tile_m)
    yield from _route_and_sort(problem, policy, gpu, layout)
    if problem.experts:
        yield from product_launches(gate_up_product(problem), policy.gate_up, gpu)
        yield from product_launches(down_product(problem, policy.scatter), policy.down, gpu)
    for products in shared_products(problem):
        for product, chosen in zip(products, (policy.shared_gate_up, policy.shared_down), strict=True):
            yield from product_launches(product, chosen or choose_gemm_policy(product, gpu), gpu)
    yield _combine(problem, policy, gpu, layout)


def _route_and_sort(
    problem: LayerProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout
) -> Iterator[Launch]:
    sort, sorting, routing = problem.sort, policy.sorting, policy.routing
    if not isinstance(problem, LogitsProblem):
        yield from counting_launches(sort, sorting, gpu)
    elif routing is None:
        raise ValueError("policy.routing is None, but moe_layer routes; take a Policy from tw.explain.")
    elif routing.rows * problem.k != sorting.chunk or sorting.pipeline == "recount":
        yield from routing_launches(problem.routing, routing, gpu)
        yield from counting_launches(sort, sorting, gpu)
    else:
        blocks = ceil_div(problem.tokens, routing.rows)
        overlap = policy.gate_up.overlap
        arguments = routing_arguments(problem.routing, routing, gpu) | sorting_arguments(sort, sorting)
        if blocks == 1:
            arguments |= {"chunks": None}
        yield Launch(
            "top-k and sort" if blocks == 1 else "top-k and count",
            route_and_sort_kernel,
            blocks,
            arguments | {"layout": layout if blocks == 1 else None, "OVERLAP": overlap},
            routing.warps,
            overlap=overlap,
            notes=routing_notes(problem.routing, routing),
        )
        if blocks <= 1:
            return
    yield from placing_launches(sort, sorting, gpu, layout, write_compact)


def _combine(problem: LayerProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout) -> Launch:
    tokens, hidden = problem.x.shape
    # One vector to a lane. Few tokens take one warp a block, to spread over the processors.
    warps = 4 if tokens >= gpu.processors else 1
    width = 8 * gpu.lanes * warps
    arguments = {
        "weighted_routes": matrix(weighted_routes(problem)),
        "sorted_rows": layout.rows,
        "shared": tuple(shared_outputs(problem)) or None,
        "out": matrix(problem.outputs[0]),
        "hidden": hidden,
        "K": problem.sort.ids.shape[1],
        "SCATTERED": policy.scatter,
        "WIDTH": width,
        "OVERLAP": policy.down.overlap,
    }
    blocks = tokens * ceil_div(hidden, width)
    return Launch("sum of routes", combine_kernel, blocks, arguments, warps, overlap=policy.down.overlap)
