"""Keep memory busy between two products, by prefetching the second one's weights into L2."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Tile, Tiling
from tilework.ops.gemm.product import Product
from tilework.runtime.counts import least
from tilework.runtime.launch import Varying
from tilework.runtime.sizes import ceil_div

_PIECE = tl.constexpr(2048)  # bytes that one thread prefetches
_MOST_PIECES = tl.constexpr(128)

_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], 2048; mov.b32 $0, 0; }"
)


class Ahead(NamedTuple):
    """A `product.Upcoming`, in bytes."""

    pointer: Any  # a Buffer on the host
    group_stride: int
    in_group: int
    in_tile: int


@triton.jit
def read_ahead(ahead: Ahead, tile: Tile, tiling: Tiling) -> None:
    """Prefetch this tile's share of its group's weights. The group's column tiles divide them evenly."""
    in_tile = tl.arange(0, _MOST_PIECES) * _PIECE
    in_group = tile.first_column // tiling.width * ahead.in_tile + in_tile
    wanted = (in_tile < ahead.in_tile) & (in_group < ahead.in_group)
    addresses = ahead.pointer.to(tl.int64) + tl.cast(tile.group, tl.int64) * ahead.group_stride + in_group
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [addresses, wanted.to(tl.int32)], tl.int32, False, 1)


def ahead_of(product: Product, tiling: Tiling) -> Ahead | None:
    if product.upcoming is None:
        return None
    stack, pieces = product.upcoming.stack, product.upcoming.bytes_in_group // _PIECE.value
    in_tile = least(ceil_div(pieces, ceil_div(product.columns, tiling.width)), _MOST_PIECES.value)
    stride = stack.strides[0] * stack.dtype.itemsize
    return Ahead(stack, Varying(stride), Varying(pieces * _PIECE.value), Varying(in_tile * _PIECE.value))
