"""The routing kernel."""

import triton
import triton.language as tl

from tilework.ops.routing.pipeline import Router, RowTiling, select_experts
from tilework.tile.order import await_previous_kernel
from tilework.tile.window import Matrix, addresses


@triton.jit
def route_block(
    router: Router, weights_out: Matrix, ids_out: Matrix, tiling: RowTiling
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Route this block's tokens. Return each route's number, its expert and whether it exists."""
    tokens = tl.program_id(0) * tiling.rows + tl.arange(0, tiling.rows)[None, :, None]
    slots = tl.arange(0, tiling.slots)[None, None, :]
    weights, ids = select_experts(router, tokens, tiling)
    exists = (tokens < router.tokens) & (slots < router.k)
    tl.store(addresses(weights_out, tokens, slots), weights, exists)
    tl.store(addresses(ids_out, tokens, slots), ids, exists)
    return tokens * router.k + slots, ids, exists


@triton.jit
def routing_kernel(
    router: Router, weights: Matrix, ids: Matrix, numbers: Matrix, tiling: RowTiling, OVERLAP: tl.constexpr
) -> None:
    await_previous_kernel(OVERLAP)
    routes, _, exists = route_block(router, weights, ids, tiling)
    if numbers is not None:
        tokens, slots = routes // router.k, routes % router.k
        tl.store(addresses(numbers, tokens, slots), slots * router.tokens + tokens, exists)
