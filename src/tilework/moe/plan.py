"""The layer's launches: route and sort, two products, and a sum over each token's routes."""

from collections.abc import Iterator
from dataclasses import replace

from tilework.moe import products, summing
from tilework.moe.defaults import adapter_policy
from tilework.moe.factors import converting_launches
from tilework.moe.kernel import (
    SortedTiles,
    combine_kernel,
    reorder_kernel,
    route_and_sort_kernel,
    rows_of_tiles,
)
from tilework.moe.policy import MoePolicy
from tilework.moe.problem import LayerProblem, LogitsProblem
from tilework.ops.gemm.defaults import choose_gemm_policy
from tilework.ops.gemm.invariance import rounds_alike_in_any_tiles
from tilework.ops.gemm.plan import extended, product_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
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
    gate_up = products.gate_up_product(problem, is_sorted, policy.read_ahead)
    down = products.down_product(problem, is_sorted, policy.scatter)
    layout = compact_layout(problem.sort, problem.held, policy.gate_up.tile_m)
    routing = [launch for launch in _route_and_sort(problem, policy, gpu, layout) if launch.blocks > 0]
    for experts in (problem.experts, problem.shared):
        yield from converting_launches(experts, problem.x.dtype)
    yield from routing
    sums_in_down = policy.sums_in_down and not is_sorted and summing.can_sum(problem, down, policy.down)
    if problem.held:
        if problem.experts.gate_up.order is not None:
            yield _reorder(problem, policy, layout)
        elif problem.experts.gate_up.smooths_by_expert:
            yield from _quantize_routes(gate_up, policy.quantize_tokens, gpu, layout, problem.slots)
        else:  # quantising the tokens does not need their routes, so it overlaps the routing
            yield from _quantize(gate_up, policy.quantize_tokens, gpu, beside=bool(routing))
        work = None if down.earlier or sums_in_down else down.quantization  # those two read the floats
        if work and policy.gate_up.backend.quantizes(gate_up, policy.gate_up, work):
            gate_up, down = gate_up.quantizing_out(work), replace(down, quantization=None)
        yield from _multiply(problem, gate_up, policy.gate_up, gpu)
        if not sums_in_down:
            yield from _quantize(down, policy.quantize_activations, gpu)
            yield from _multiply(problem, down, policy.down, gpu)
    for pair in products.shared_products(problem):
        for product, gemm in zip(pair, (policy.shared_gate_up, policy.shared_down), strict=True):
            yield from _quantize(product, None, gpu)
            yield from _multiply(problem, product, gemm or choose_gemm_policy(product, gpu), gpu)
    if sums_in_down:
        yield summing.launch(problem, down, policy.down, gpu)
    else:
        yield _combine(problem, policy, gpu, layout)


def _multiply(problem: LayerProblem, product: Product, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    if not problem.batch_invariant:  # smaller batches round the update first
        product = extended(product, policy)
    earlier = [(each, adapter_policy(problem, each, policy.tile_m, gpu)) for each in product.earlier]
    for each, tiles in (*earlier, (product, policy)):
        contracts = not (problem.batch_invariant and rounds_alike_in_any_tiles(each, gpu))
        yield from (replace(launch, contracts=contracts) for launch in product_launches(each, tiles, gpu))


def _quantize(
    product: Product, policy: QuantPolicy | None, gpu: Gpu, beside: bool = False
) -> Iterator[Launch]:
    if work := product.quantization:
        yield from quant_launches(work, policy or choose_quant_policy(work, gpu), gpu, beside=beside)


def _quantize_routes(
    product: Product, policy: QuantPolicy | None, gpu: Gpu, layout: CompactLayout, k: int
) -> Iterator[Launch]:
    """Each route gets codes of its own, smoothed for its expert."""
    if work := product.quantization:
        tiles, rows = _sorted_tiles(layout, k)
        policy = policy or choose_quant_policy(work, gpu)
        yield from quant_launches(replace(work, rows=rows), policy, gpu, rows_of_tiles, tiles)


def _reorder(problem: LayerProblem, policy: MoePolicy, layout: CompactLayout) -> Launch:
    tiles, rows = _sorted_tiles(layout, problem.slots)
    order, hidden = problem.experts.gate_up.order, problem.x.shape[1]
    assert order is not None
    height, width = 4, 512  # 16 values a thread in 4 warps, so that many gathers are in flight
    out = matrix(products.reordered_tokens(problem))
    arguments = {"x": matrix(problem.x), "order": matrix(order), "out": out, "tiles": tiles, "hidden": hidden}
    arguments |= {"ROWS": height, "WIDTH": width}
    blocks = ceil_div(rows, height) * ceil_div(hidden, width)
    return Launch("reorder tokens", reorder_kernel, blocks, arguments, 4, overlap=policy.gate_up.overlap)


def _sorted_tiles(layout: CompactLayout, k: int) -> tuple[SortedTiles, int]:
    """And the most rows that they can cover."""
    capacity = layout.tiles.entries.shape[0]
    tiles = SortedTiles(layout.tiles, layout.numbers, Varying(capacity), max(k, 1))
    return tiles, capacity * layout.tiles.height


def _route_and_sort(
    problem: LayerProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout
) -> Iterator[Launch]:
    sort, sorting, routing = problem.sort, policy.sorting, policy.routing
    if isinstance(problem, LogitsProblem) and routing is not None:
        if sorting is not None and _fuses(problem, routing, sorting):
            yield _fused_routing(problem, policy, gpu, layout)
            if problem.tokens > routing.rows:
                yield from placing_launches(sort, sorting, gpu, layout, write_compact)
            return
        yield from routing_launches(problem.routing, routing, gpu)
    if sorting is not None:
        yield from counting_launches(sort, sorting, gpu)
        yield from placing_launches(sort, sorting, gpu, layout, write_compact)


def _fuses(problem: LogitsProblem, routing: RoutingPolicy, sorting: SortingPolicy) -> bool:
    """Whether top-k and the sort can share a kernel: one block's routes must be one chunk of the sort."""
    fits = routing.rows * problem.k == sorting.chunk and sorting.pipeline != "recount"
    return fits and not problem.batch_invariant  # another kernel might add a row's weights in another order


def _fused_routing(problem: LogitsProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout) -> Launch:
    routing, sorting, overlap = policy.routing, policy.sorting, policy.gate_up.overlap
    assert routing is not None and sorting is not None
    blocks = ceil_div(problem.tokens, routing.rows)
    arguments = routing_arguments(problem.routing, routing, gpu) | sorting_arguments(problem.sort, sorting)
    arguments |= {"chunks": None, "layout": layout} if blocks == 1 else {"layout": None}
    name = "top-k and sort" if blocks == 1 else "top-k and count"
    notes = routing_notes(problem.routing, routing)
    return Launch(name, route_and_sort_kernel, blocks, arguments, routing.warps, overlap=overlap, notes=notes)


def _combine(problem: LayerProblem, policy: MoePolicy, gpu: Gpu, layout: CompactLayout) -> Launch:
    sort, out = problem.sort, problem.outputs[0]
    places, limit = (layout.rows, sort.routes) if policy.sorting else (sort.ids, problem.held)
    rows, shared = products.weighted_routes(problem), tuple(products.shared_outputs(problem))
    scattered, overlap = policy.scatter or not policy.sorting, policy.down.overlap
    return combine_launch(rows, places, limit, out, problem.slots, gpu, shared, scattered, overlap)


def combine_launch(
    rows: Buffer,
    places: Buffer,
    limit: int,
    out: Buffer,
    k: int,
    gpu: Gpu,
    shared: tuple[Buffer, ...] = (),
    scattered: bool = False,
    overlap: bool = False,
) -> Launch:
    tokens, hidden = out.shape
    # Each thread takes 16 bytes of a row. Few tokens get one warp a block, to spread over the SMs.
    warps = 4 if tokens >= gpu.processors else 1
    width = 8 * gpu.lanes * warps
    arguments = {
        "weighted_routes": matrix(rows),
        "places": places,
        "shared": shared or None,
        "out": matrix(out),
    }
    arguments |= {"limit": Varying(limit), "hidden": hidden, "K": k, "SCATTERED": scattered, "WIDTH": width}
    blocks = tokens * ceil_div(hidden, width)
    return Launch("sum of routes", combine_kernel, blocks, arguments, warps, overlap=overlap)
