"""The rules that choose a MoePolicy."""

from dataclasses import replace

from tilework.moe import summing
from tilework.moe.policy import MoePolicy, can_skip_sort
from tilework.moe.problem import LayerProblem, LogitsProblem
from tilework.moe.products import down_product, gate_up_product, shared_products
from tilework.moe.tuning import with_tuning
from tilework.ops.gemm.defaults import choose_gemm_policy, tile_height
from tilework.ops.gemm.invariance import fixed_policy, made_invariant, rounds_alike_in_any_tiles
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product
from tilework.ops.quant.defaults import choose_quant_policy
from tilework.ops.routing.defaults import choose_routing_policy
from tilework.ops.routing.policy import RoutingPolicy
from tilework.ops.routing.problem import RoutingProblem
from tilework.ops.sorting.defaults import choose_sorting_policy, policy_for_counted_chunks
from tilework.ops.sorting.policy import SortingPolicy
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import clamp, power_of_two

# Ranking compares all pairs of a chunk's routes, which stays under a microsecond up to here.
_FUSED_CHUNK = 128
_MOST_COUNTS_A_ROUTE = 8  # each chunk has a histogram, so short chunks of many experts would waste memory
_READ_AHEAD = 3 * 2**20  # bytes that DRAM delivers in the microsecond between two launches


def choose_moe_policy(problem: LayerProblem, gpu: Gpu) -> MoePolicy:
    policy = _by_rule(problem, gpu)
    is_as_tuned = not (problem.batch_invariant or problem.experts.is_adapted)
    return with_tuning(policy, problem, gpu) if is_as_tuned else policy


def adapter_policy(problem: LayerProblem, product: Product, tile_m: int, gpu: Gpu) -> GemmPolicy:
    """A grouped product shares the layer's table of tiles, and so its `tile_m`."""
    if _has_fixed_tiles(problem, gpu):
        return replace(fixed_policy(product, gpu), tile_m=tile_m)
    policy = choose_gemm_policy(product, gpu, tile_m if product.grouped else None, any_a=True)
    return made_invariant(policy, product) if problem.batch_invariant else policy


def _by_rule(problem: LayerProblem, gpu: Gpu) -> MoePolicy:
    sort = problem.sort
    routing, sorting = _choose_routing_and_sorting(problem, gpu)
    among = sort.experts if sort.renumber is None else sort.renumber.numel
    is_sorted = sorting is not None
    products = gate_up_product(problem, is_sorted), down_product(problem, is_sorted, scatter=False)
    # Both GEMMs share one tile table, and so one tile_m. It is under 16 only if both ask for that.
    low, high = sorted(tile_height(each, gpu, sort.routes, among, most=problem.tokens) for each in products)
    tile_m = max(low, min(high, 16))
    if problem.experts.is_adapted:  # an adapter's products run in plain Triton, which takes powers of two
        tile_m = clamp(tile_m, 16, 128)
    fast_sums = problem.fast_sums and not problem.batch_invariant

    def gemm_policy(product: Product, height: int | None) -> GemmPolicy:
        if _has_fixed_tiles(problem, gpu):
            return fixed_policy(product, gpu)
        policy = choose_gemm_policy(product, gpu, height, fast_sums)
        return made_invariant(policy, product) if problem.batch_invariant else policy

    gate_up, down = (gemm_policy(each, tile_m) for each in products)
    summed = None if is_sorted or problem.batch_invariant else summing.choose(problem, products[1], down, gpu)
    down = summed or down
    scatter = down.scatters
    shared = [gemm_policy(each, None) for pair in shared_products(problem)[:1] for each in pair]
    shared_gate_up, shared_down = shared or (None, None)
    first, second = (choose_quant_policy(w, gpu) if (w := each.quantization) else None for each in products)
    is_persistent = gate_up.pipeline.startswith("hopper")  # those kernels do not prefetch
    ahead = 0 if sorting or is_persistent else _read_ahead(products[0].tiles(1, gate_up.tile_n), gpu)
    rest = shared_gate_up, shared_down, first, second, ahead, bool(summed)
    return MoePolicy(routing, sorting, gate_up, down, scatter, *rest)


def _has_fixed_tiles(problem: LayerProblem, gpu: Gpu) -> bool:
    if not problem.batch_invariant:
        return False
    pairs = [(gate_up_product(problem), down_product(problem)), *shared_products(problem)[:1]]
    return not all(rounds_alike_in_any_tiles(each, gpu) for pair in pairs for each in pair)


def _read_ahead(blocks: int, gpu: Gpu) -> int:
    """An L2 prefetch paid only where the first product is about one wave, so that its blocks end together."""
    return _READ_AHEAD if gpu.capability >= 90 and gpu.processors <= blocks <= 2 * gpu.processors else 0


def _choose_routing_and_sorting(
    problem: LayerProblem, gpu: Gpu
) -> tuple[RoutingPolicy | None, SortingPolicy | None]:
    skips = can_skip_sort(problem) and not _has_fixed_tiles(problem, gpu)
    sorting = None if skips else choose_sorting_policy(problem.sort, gpu)
    if not isinstance(problem, LogitsProblem):
        return None, sorting
    if not problem.batch_invariant:
        fused = _choose_fused_routing(problem.routing, gpu)
        if skips:
            return fused, None
        chunk = fused.rows * problem.k
        has_small_histograms = problem.sort.bins <= _MOST_COUNTS_A_ROUTE * chunk
        if chunk <= _FUSED_CHUNK and (problem.tokens <= 16 or has_small_histograms):
            return fused, policy_for_counted_chunks(problem.sort, chunk)
    return choose_routing_policy(problem.routing, gpu), sorting


def _choose_fused_routing(routing: RoutingProblem, gpu: Gpu) -> RoutingPolicy:
    """Give a block as many tokens as fill one chunk of the sort, while each thread holds few logits."""
    pipeline = choose_routing_policy(routing, gpu).pipeline
    width = power_of_two(routing.experts)
    rows = max(1, min(_FUSED_CHUNK // power_of_two(routing.k), 8192 // width))
    # Three size classes, so that a few tokens do not pay for a full block.
    rows = min(rows, 1 if routing.tokens == 1 else 16 if routing.tokens <= 16 else rows)
    warps = clamp(rows * width // 128, 1 if rows == 1 else 4, 8)
    if pipeline == "warp_per_row":
        warps = min(warps, rows)
    return RoutingPolicy(pipeline, rows, warps)
