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
from tilework.ops.quant.defaults import choose_quant_policy
from tilework.ops.quant.plan import quant_launches
from tilework.ops.quant.policy import QuantPolicy
from tilework.ops.routing.plan import routing_arguments, routing_launches, routing_notes
from tilework.ops.routing.policy import RoutingPolicy
from tilework.ops.sorting.epilogue import CompactLayout, write_compact
from tilework.ops.sorting.plan import compact_layout, counting_launches, placing_launches, sorting_arguments
from tilework.ops.sorting.policy import SortingPolicy
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.sizes import ceil_div
from tilework.tile.window import matrix


def layer_launches(problem: LayerProblem, policy: MoePolicy, gpu: Gpu) -> Iterator[Launch]:
    policy.check_against(problem, gpu)
    is_sorted = policy.sorting is not None
    layout = compact_layout(problem.sort, problem.experts, policy.gate_up.tile_m)
    routing = [launch for launch in _route_and_sort(problem, policy, gpu, layout) if launch.blocks > 0]
    yield from routing
    if problem.experts:
        gate_up = gate_up_step(problem, is_sorted, policy.read_ahead)
        down = down_step(problem, is_sorted, policy.scatter)
        if problem.routed.first.smooths_by_expert:
            yield from _quantize_routes(gate_up, policy.quantize_tokens, gpu, layout, problem.slots)
        else:  # the tokens' codes do not depend on their routes
            yield from _quantize(gate_up, policy.quantize_tokens, gpu, beside=bool(routing))
        yield from _multiply(gate_up, policy.gate_up, gpu)
        yield from _quantize(down, policy.quantize_activations, gpu)
        yield from _multiply(down, policy.down, gpu)
    for steps in shared_steps(problem):
        for step, gemm in zip(steps, (policy.shared_gate_up, policy.shared_down), strict=True):
            yield from _quantize(step, None, gpu)
            yield from _multiply(step, gemm, gpu)
    yield _combine(problem, policy, gpu, layout)


def _quantize(step: Step, policy: QuantPolicy | None, gpu: Gpu, beside: bool = False) -> Iterator[Launch]:
    if work := step.quantization:
        yield from quant_launches(work, policy or choose_quant_policy(work, gpu), gpu, beside=beside)


def _quantize_routes(
    step: Step, policy: QuantPolicy | None, gpu: Gpu, layout: CompactLayout, k: int
) -> Iterator[Launch]:
    """Each route gets codes of its own, smoothed for its expert."""
    if work := step.quantization:
        capacity = layout.tiles.entries.shape[0]
        tiles = SortedTiles(layout.tiles, layout.numbers, Varying(capacity), max(k, 1))
        policy = policy or choose_quant_policy(work, gpu)
        work = replace(work, rows=capacity * layout.tiles.height)
        yield from quant_launches(work, policy, gpu, rows_of_tiles, tiles)


def _multiply(step: Step, policy: GemmPolicy | None, gpu: Gpu) -> Iterator[Launch]:
    return product_launches(step.product, policy or choose_gemm_policy(step.product, gpu), gpu)


def _route_and_sort(
    problem: LayerProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout
) -> Iterator[Launch]:
    sort, sorting, routing = problem.sort, policy.sorting, policy.routing
    if isinstance(problem, LogitsProblem) and routing is not None:
        if sorting is not None and _fuses(problem, routing, sorting):
            yield _fused_routing(problem, routing, sorting, policy.gate_up.overlap, gpu, layout)
            if problem.tokens > routing.rows:
                yield from placing_launches(sort, sorting, gpu, layout, write_compact)
            return
        yield from routing_launches(problem.routing, routing, gpu)
    if sorting is not None:
        yield from counting_launches(sort, sorting, gpu)
        yield from placing_launches(sort, sorting, gpu, layout, write_compact)


def _fuses(problem: LogitsProblem, routing: RoutingPolicy, sorting: SortingPolicy) -> bool:
    fits = routing.rows * problem.k == sorting.chunk and sorting.pipeline != "recount"
    return fits and not problem.batch_invariant  # another kernel might add a row's weights in another order


def _fused_routing(
    problem: LogitsProblem,
    routing: RoutingPolicy,
    sorting: SortingPolicy,
    overlap: bool,
    gpu: Gpu,
    layout: CompactLayout,
) -> Launch:
    blocks = ceil_div(problem.tokens, routing.rows)
    arguments = routing_arguments(problem.routing, routing, gpu) | sorting_arguments(problem.sort, sorting)
    arguments |= {"chunks": None, "layout": layout} if blocks == 1 else {"layout": None}
    return Launch(
        "top-k and sort" if blocks == 1 else "top-k and count",
        route_and_sort_kernel,
        blocks,
        arguments,
        routing.warps,
        overlap=overlap,
        notes=routing_notes(problem.routing, routing),
    )


def _combine(problem: LayerProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout) -> Launch:
    sort = problem.sort
    return combine_launch(
        weighted_routes(problem),
        *((layout.rows, sort.routes) if policy.sorting else (sort.ids, problem.experts)),
        problem.outputs[0],
        problem.slots,
        gpu,
        shared=tuple(shared_outputs(problem)),
        scattered=policy.scatter or not policy.sorting,
        overlap=policy.down.overlap,
    )


def combine_launch(
    rows: Buffer,
    places: Buffer,
    limit: int,
    out: Buffer,
    k: int,
    gpu: Gpu,
    *,
    shared: tuple[Buffer, ...] = (),
    scattered: bool = False,
    overlap: bool = False,
) -> Launch:
    tokens, hidden = out.shape
    # One vector to a lane. Few tokens take one warp a block, to spread over the processors.
    warps = 4 if tokens >= gpu.processors else 1
    width = 8 * gpu.lanes * warps
    arguments = {
        "weighted_routes": matrix(rows),
        "places": places,
        "limit": Varying(limit),
        "shared": shared or None,
        "out": matrix(out),
        "hidden": hidden,
        "K": k,
        "SCATTERED": scattered,
        "WIDTH": width,
    }
    blocks = tokens * ceil_div(hidden, width)
    return Launch("sum of routes", combine_kernel, blocks, arguments, warps, overlap=overlap)
