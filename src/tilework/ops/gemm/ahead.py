"""Keep memory busy between two products, by asking L2 for the second one's weights during the first."""

import triton
import triton.language as tl

from tilework.ops.gemm.arguments import Ahead, Tile, Tiling

PIECE = tl.constexpr(2048)  # bytes that one thread asks for
MOST_PIECES = tl.constexpr(128)

_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 2048; mov.b32 $0, 0; }"
)


@triton.jit
def read_ahead(ahead: Ahead, tile: Tile, tiling: Tiling) -> None:
    """A group's column tiles share its bytes among them."""
    in_tile = tl.arange(0, MOST_PIECES) * PIECE
    in_group = tile.first_column // tiling.width * ahead.in_tile + in_tile
    wanted = (in_tile < ahead.in_tile) & (in_group < ahead.in_group)
    addresses = ahead.pointer.to(tl.int64) + tl.cast(tile.group, tl.int64) * ahead.group_stride + in_group
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [addresses, wanted.to(tl.int32)], tl.int32, False, 1)
