"""Write out the sorted routes, given each one's rank among the routes to its expert."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilework.ops.sorting.pipeline import Routes
from tilework.runtime.buffer import Buffer
from tilework.tile.scan import exclusive_sum
from tilework.tile.table import TileTable, write_count, write_tiles


class Ranked(NamedTuple):
    """One block's chunk of routes, with their ranks."""

    numbers: tl.tensor
    experts: tl.tensor
    ranks: tl.tensor  # how many earlier routes go to the same expert
    exists: tl.tensor  # in bounds
    valid: tl.tensor  # in bounds, and not skipped


class CompactLayout(NamedTuple):
    """The layer's own layout, which has no padding."""

    numbers: Buffer  # the route in each sorted row
    rows: Buffer  # the sorted row of each route, or -1
    tiles: TileTable
    groups: tl.constexpr  # how many experts have weights; None unless a mask could enable more


@triton.jit
def write_compact(layout: CompactLayout, routes: Routes, chunk: Ranked, totals: tl.tensor) -> None:
    groups = local_ids(routes, chunk.experts)
    valid = chunk.valid
    if layout.groups is not None:  # the mask is on the device, so the host could not check its count
        valid &= groups < layout.groups
        totals = tl.where(local_ids(routes, tl.arange(0, routes.bins)) < layout.groups, totals, 0)

    starts = tl.gather(exclusive_sum(totals), chunk.experts, 0)
    rows = starts + chunk.ranks
    tl.store(layout.numbers + rows, chunk.numbers, valid)
    tl.store(layout.rows + chunk.numbers, tl.where(valid, rows, -1), chunk.exists)

    # The route in a tile's first row writes that tile's table entry, which avoids a search for the tile's
    # expert.
    tile_counts = tl.cdiv(totals, layout.tiles.height)
    tiles = tl.gather(exclusive_sum(tile_counts), chunk.experts, 0) + chunk.ranks // layout.tiles.height
    ends = starts + tl.gather(totals, chunk.experts, 0)
    write_tiles(layout.tiles, tiles, groups, rows, ends, valid & (chunk.ranks % layout.tiles.height == 0))
    write_count(layout.tiles, tl.sum(tile_counts))


@triton.jit
def local_ids(routes: Routes, experts: tl.tensor) -> tl.tensor:
    """Each expert's index among those that the mask enables."""
    if routes.enabled is not None:
        experts = tl.gather(exclusive_sum(enabled_bins(routes).to(tl.int32)), experts, 0)
    return experts


@triton.jit
def enabled_bins(routes: Routes) -> tl.tensor:
    bins = tl.arange(0, routes.bins)
    enabled = bins < routes.experts
    if routes.enabled is not None:
        enabled = tl.load(routes.enabled + bins, enabled, other=0) != 0
    return enabled
