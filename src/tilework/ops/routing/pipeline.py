"""Choose the top k of each row of a tile.

A tile is [passes, rows, span]: expert e of a row sits at [e // span, row, e % span]. When the span is what
one warp loads at once, Triton gives each warp whole rows, and no reduction leaves the warp. When the span is
the whole row, the block shares it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.ops.routing.scores import log_of_sum, nan_as_lowest, row_max, row_min, scores_of
from tilework.runtime.buffer import Buffer
from tilework.tile.bits import LOWEST_KEY, from_key, to_key
from tilework.tile.window import Matrix, addresses


class Router(NamedTuple):
    logits: Matrix
    tokens: int
    experts: tl.constexpr
    k: tl.constexpr
    sigmoid: bool
    renormalize: bool
    bias: Buffer | None
    bias_stride: int | None
    groups: tl.constexpr
    keep_groups: tl.constexpr
    scale: float


class RowTiling(NamedTuple):
    passes: tl.constexpr
    rows: tl.constexpr
    span: tl.constexpr
    slots: tl.constexpr  # k, rounded up to a power of two


class Choice(NamedTuple):
    ids: tl.tensor  # [1, rows, slots], best first. Slots past k hold junk
    keys: tl.tensor  # of what they were ranked by
    logits: tl.tensor  # the whole tile
    real: tl.tensor  # which of its places are experts


@triton.jit
def select_experts(router: Router, tiling: RowTiling) -> Choice:
    """Take each row's best k times. What is taken or ruled out gets the lowest key."""
    experts = (
        tl.arange(0, tiling.passes)[:, None, None] * tiling.span + tl.arange(0, tiling.span)[None, None, :]
    )
    real = experts < router.experts
    logits = nan_as_lowest(_load_rows(router.logits, router, tiling))

    # Softmax and sigmoid keep the order of the logits, which do not underflow into ties as scores do.
    ranked = logits
    if router.bias is not None:
        bias = _load_rows(Matrix(router.bias, None, router.bias_stride), router, tiling)
        ranked = nan_as_lowest(scores_of(logits, logits, real, router.sigmoid) + bias)
    keys = tl.where(real, to_key(ranked), LOWEST_KEY)
    if router.keep_groups < router.groups:
        keys = tl.where(_in_best_groups(router, keys, experts), keys, LOWEST_KEY)

    slots = tl.arange(0, tiling.slots)[None, None, :]
    ids = tl.zeros((1, tiling.rows, tiling.slots), tl.int32)
    best_keys = tl.zeros((1, tiling.rows, tiling.slots), tl.int32)
    for slot in range(router.k):
        best, winner = _best(keys, experts)
        keys = tl.where(experts == winner, LOWEST_KEY, keys)
        ids = tl.where(slots == slot, winner, ids)
        best_keys = tl.where(slots == slot, best, best_keys)
    return Choice(ids, best_keys, logits, real)


@triton.jit
def _load_rows(values: Matrix, router: Router, tiling: RowTiling) -> tl.tensor:
    """Loaded flat, since Triton's releases differ on whether the passes or the rows go to the warps."""
    places = tl.arange(0, tiling.passes * tiling.rows * tiling.span)
    tokens = tl.program_id(0) * tiling.rows + places // tiling.span % tiling.rows
    experts = places // (tiling.rows * tiling.span) * tiling.span + places % tiling.span
    exists = (tokens < router.tokens) & (experts < router.experts)
    tile = tl.load(addresses(values, tokens, experts), exists, other=0)
    return tile.reshape(tiling.passes, tiling.rows, tiling.span)


@triton.jit
def _best(keys: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest key and its lowest place."""
    best = row_max(keys)
    return best, row_min(tl.where(keys == best, places, 2**31 - 1))


@triton.jit
def _in_best_groups(router: Router, keys: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """A group is worth the sum of its two best scores, as in DeepSeek-V3."""
    size: tl.constexpr = router.experts // router.groups
    group = experts // size
    worth = tl.full(keys.shape, LOWEST_KEY, tl.int32)  # for each expert, that of its group
    for each in range(router.groups):
        members = tl.where(group == each, keys, LOWEST_KEY)
        best, winner = _best(members, experts)
        total = from_key(best)
        if size > 1:
            second = from_key(row_max(tl.where(experts == winner, LOWEST_KEY, members)))
            total = total + second if router.bias is not None else log_of_sum(total, second, router.sigmoid)
        worth = tl.where(group == each, to_key(nan_as_lowest(total)), worth)
    for _ in range(router.keep_groups):
        worth = tl.where(group == _best(worth, group)[1], LOWEST_KEY, worth)
    return (worth == LOWEST_KEY) & (experts < router.experts)
