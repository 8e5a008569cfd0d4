"""Choose the top k of each row of a tile.

A tile is [passes, rows, span]: expert e of a row sits at [e // span, row, e % span]. When the span is what
one warp loads at once, Triton gives each warp whole rows, and no reduction leaves the warp. When the span is
the whole row, the block shares it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.runtime.buffer import Buffer
from tilework.tile.window import Matrix, addresses

_RETIRED = tl.constexpr(-(2**31))  # ranks below every float, -inf included
_LARGEST = tl.constexpr(3.4028234663852886e38)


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


@triton.jit
def select_experts(router: Router, tokens: tl.tensor, tiling: RowTiling) -> tuple[tl.tensor, tl.tensor]:
    """For `tokens` [1, rows, 1], return weights and ids [1, rows, slots]. Slots past k hold junk."""
    experts = (
        tl.arange(0, tiling.passes)[:, None, None] * tiling.span + tl.arange(0, tiling.span)[None, None, :]
    )
    real = experts < router.experts
    live = tokens < router.tokens
    logits = _nan_as_lowest(_load_rows(router.logits, router, tiling))

    # Softmax and sigmoid keep the order of the logits, which do not underflow into ties as scores do.
    ranked = logits
    if router.bias is not None:
        bias = _load_rows(Matrix(router.bias, None, router.bias_stride), router, tiling)
        ranked = _nan_as_lowest(_scores(router, logits, logits, real) + bias)
    keys = tl.where(real, _to_key(ranked), _RETIRED)
    if router.keep_groups < router.groups:
        keys = tl.where(_in_best_groups(router, keys, experts), keys, _RETIRED)

    slots = tl.arange(0, tiling.slots)[None, None, :]
    ids = tl.zeros((1, tiling.rows, tiling.slots), tl.int32)
    best_keys = tl.zeros((1, tiling.rows, tiling.slots), tl.int32)
    for slot in range(router.k):
        best, winner = _best(keys, experts)
        keys = tl.where(experts == winner, _RETIRED, keys)
        ids = tl.where(slots == slot, winner, ids)
        best_keys = tl.where(slots == slot, best, best_keys)

    if router.bias is None:
        chosen = _from_key(best_keys)
    else:
        chosen = _nan_as_lowest(tl.load(addresses(router.logits, tokens, ids), live, other=0))
    if router.renormalize:
        weights = _shares(router, chosen, slots < router.k)
    else:
        weights = _scores(router, chosen, logits, real)
    return weights * router.scale, ids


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
    """Each row's largest key and its lowest place. An integer reduction over a warp is one instruction."""
    best = _row_max(keys)
    return best, _row_min(tl.where(keys == best, places, 2**31 - 1))


@triton.jit
def _in_best_groups(router: Router, keys: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """A group is worth the sum of its two best scores, as in DeepSeek-V3."""
    size: tl.constexpr = router.experts // router.groups
    group = experts // size
    worth = tl.full(keys.shape, _RETIRED, tl.int32)  # for each expert, that of its group
    for each in range(router.groups):
        members = tl.where(group == each, keys, _RETIRED)
        best, winner = _best(members, experts)
        total = _from_key(best)
        if size > 1:
            second = _from_key(_row_max(tl.where(experts == winner, _RETIRED, members)))
            total = total + second if router.bias is not None else _log_of_sum(router, total, second)
        worth = tl.where(group == each, _to_key(_nan_as_lowest(total)), worth)
    for _ in range(router.keep_groups):
        worth = tl.where(group == _best(worth, group)[1], _RETIRED, worth)
    return (worth == _RETIRED) & (experts < router.experts)


@triton.jit
def _log_of_sum(router: Router, larger: tl.tensor, smaller: tl.tensor) -> tl.tensor:
    """Of two logits' scores, which may both underflow. Softmax's divisor is the same for a whole row."""
    larger, smaller = _finite(larger), _finite(smaller)
    if router.sigmoid:
        larger = tl.minimum(larger, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(larger)))
        smaller = tl.minimum(smaller, 0.0) - tl.log(1.0 + tl.exp(-tl.abs(smaller)))
    return larger + tl.log(1.0 + tl.exp(smaller - larger))


@triton.jit
def _scores(router: Router, logits: tl.tensor, row: tl.tensor, real: tl.tensor) -> tl.tensor:
    """The scores of `logits`, which are some or all of `row`."""
    if router.sigmoid:
        return _scaled_sigmoid(logits, 0.0)
    else:
        row = _finite(row)
        peak = _row_max(tl.where(real, row, -_LARGEST))
        return tl.exp(_finite(logits) - peak) / _row_sum(tl.where(real, tl.exp(row - peak), 0.0))


@triton.jit
def _shares(router: Router, chosen: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Scores over their sum. They are scaled by the largest first, since all of them may underflow."""
    chosen = _finite(chosen)
    peak = _row_max(tl.where(real, chosen, -_LARGEST))
    scores = _scaled_sigmoid(chosen, tl.minimum(peak, 0.0)) if router.sigmoid else tl.exp(chosen - peak)
    return scores / _row_sum(tl.where(real, scores, 0.0))


@triton.jit
def _scaled_sigmoid(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """sigmoid(x) / exp(shift)"""
    return tl.exp(tl.minimum(x, 0.0) - shift) / (1.0 + tl.exp(-tl.abs(x)))


@triton.jit
def _nan_as_lowest(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Equal infinities then share their weight, where inf - inf would make it NaN."""
    return tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)


@triton.jit
def _to_key(x: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does, with both zeros alike."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, _RETIRED - bits, bits)


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, _RETIRED - key, key).to(tl.float32, bitcast=True)


@triton.jit
def _row_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _row_min(tile: tl.tensor) -> tl.tensor:
    return tl.min(tl.min(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(tile, 0, keep_dims=True), 2, keep_dims=True)
