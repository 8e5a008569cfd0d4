"""Which row of x, and which expert's smoothing, each of a block's rows takes, and where it goes."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.tile.window import Matrix, addresses


class Rows(NamedTuple):
    token: tl.tensor  # the row of x
    expert: tl.tensor  # the row of smooth
    reads: tl.tensor  # a row that is written but not read comes out as a row of zeros would
    slot: tl.tensor  # with `row`, its place in the outputs
    row: tl.tensor
    writes: tl.tensor


class RouteIds(NamedTuple):
    ids: Matrix
    experts: int
    k: tl.constexpr


@triton.jit
def own_rows(numbers: tl.tensor, exists: tl.tensor, lookup: None) -> Rows:
    return Rows(numbers, 0, exists, 0, numbers, exists)


@triton.jit
def routed_rows(numbers: tl.tensor, exists: tl.tensor, lookup: RouteIds) -> Rows:
    """A token's routes are neighbours, so its row comes from memory once."""
    token, slot = numbers // lookup.k, numbers % lookup.k
    expert = tl.load(addresses(lookup.ids, token, slot), exists, other=-1)
    return Rows(token, expert, (expert >= 0) & (expert < lookup.experts), slot, token, exists)
