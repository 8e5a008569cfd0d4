"""The layer's launches: route and sort, two products, and a sum over each token's routes."""

from collections.abc import Iterator
from dataclasses import replace

from tilework.moe.kernel import SortedTiles, combine_kernel, route_and_sort_kernel, rows_of_tiles
from tilework.moe.policy import MoePolicy
from tilework.moe.problem import LayerProblem, LogitsProblem
from tilework.moe.products import (
    Step,
    down_step,
    gate_up_step,
    shared_outputs,
    shared_steps,
    weighted_routes,
)
from tilework.ops.gemm.defaults import choose_gemm_policy
from tilework.ops.gemm.plan import product_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.quant.plan import quant_launches
from tilework.ops.quant.policy import QuantPolicy, choose_quant_policy
from tilework.ops.routing.plan import routing_arguments, routing_launches, routing_notes
from tilework.ops.sorting.epilogue import CompactLayout, write_compact
from tilework.ops.sorting.plan import compact_layout, counting_launches, placing_launches, sorting_arguments
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.sizes import ceil_div
from tilework.tile.window import matrix


def layer_launches(problem: LayerProblem, policy: MoePolicy, gpu: Gpu) -> Iterator[Launch]:
    layout = compact_layout(problem.sort, problem.experts, policy.gate_up.tile_m)
    yield from _route_and_sort(problem, policy, gpu, layout)
    if problem.experts:
        k, capacity = max(problem.sort.ids.shape[1], 1), Varying(layout.tiles.entries.shape[0])
        by_expert = problem.routed.first.smooths_by_expert
        tiles = SortedTiles(layout.tiles, layout.numbers, capacity, k) if by_expert else None
        yield from _launches(gate_up_step(problem), policy.quantize_tokens, policy.gate_up, gpu, tiles)
        yield from _launches(
            down_step(problem, policy.scatter), policy.quantize_activations, policy.down, gpu
        )
    for gate_up, down in shared_steps(problem):
        yield from _launches(gate_up, None, policy.shared_gate_up, gpu)
        yield from _launches(down, None, policy.shared_down, gpu)
    yield _combine(problem, policy, gpu, layout)


def _launches(
    step: Step, quant: QuantPolicy | None, gemm: GemmPolicy | None, gpu: Gpu, tiles: SortedTiles | None = None
) -> Iterator[Launch]:
    if work := step.quantization:
        quant = quant or choose_quant_policy(work, gpu)
        if tiles is None:
            yield from quant_launches(work, quant, gpu)
        else:
            work = replace(work, rows=tiles.capacity * tiles.table.height)
            yield from quant_launches(work, quant, gpu, rows_of_tiles, tiles)
    yield from product_launches(step.product, gemm or choose_gemm_policy(step.product, gpu), gpu)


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
