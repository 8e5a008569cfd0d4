"""The table that tells a grouped GEMM which rows each tile covers.

Groups of 3, 0 and 5 rows, in tiles of 4 rows, give a count of 3 and these entries:

    group  first row  end of the group
      0        0            3
      2        3            8
      2        7            8

No row is padded. The count stays on the device, so the host sizes the grid for the worst case.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilework.runtime.buffer import Buffer
from tilework.runtime.counts import least


class TileTable(NamedTuple):
    entries: Buffer  # [capacity, 3]
    used: Buffer  # one element: the number of valid entries
    claims: Buffer  # one element, zero between products: a persistent one counts in it the tiles taken
    height: tl.constexpr  # rows in a tile: the GEMM's tile_m


def tile_table(rows: int, groups: int, height: int) -> TileTable:
    # The worst case: every non-empty group ends in a partial tile of one row.
    capacity = (rows + least(rows, groups) * (height - 1)) // height
    return TileTable(
        Buffer.dense("tiles", (capacity, 3), torch.int32),
        Buffer.dense("tile_count", (1,), torch.int32),
        Buffer.dense("tile_claims", (1,), torch.int32),
        height,
    )


@triton.jit
def write_tiles(
    table: TileTable, index: tl.tensor, group: tl.tensor, first: tl.tensor, end: tl.tensor, mask: tl.tensor
) -> None:
    entry = table.entries + index * 3
    tl.store(entry, group, mask)
    tl.store(entry + 1, first, mask)
    tl.store(entry + 2, end, mask)


@triton.jit
def write_count(table: TileTable, count: tl.tensor) -> None:
    tl.store(table.used, count, tl.program_id(0) == 0)
    tl.store(table.claims, 0, tl.program_id(0) == 0)


@triton.jit
def read_tile(table: TileTable, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = table.entries + index * 3
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
