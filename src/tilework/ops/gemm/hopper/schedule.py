"""Which tile a persistent block takes next.

Dense tiles cost the same, so a block takes every n-th. A group's last tile may take little over half as long
as the others, so there the producer claims the first that is left, and tells the consumers in shared memory.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilework.ops.gemm.common.arguments import Extent
from tilework.ops.gemm.hopper.arguments import Ring, Staging
from tilework.ops.gemm.product import Product


def pays_to_claim(product: Product) -> bool:
    """A claim stalls the producer for an atomic's round trip, which a K of a few steps cannot hide.

    An 8-bit ring drains twice as fast, so there it pays only while partial tiles are a large share.
    """
    has_table = product.grouped and product.row_groups is None
    return has_table and product.k_bytes > 512 and (product.dtype.itemsize > 1 or product.rows <= 2**14)


@gluon.jit
def claim_next(
    index: tl.tensor, tiles: tl.tensor, ring: Ring, taken: tl.tensor, extent: Extent, staging: Staging
) -> tl.tensor:
    """The producer's, as it starts a tile. The answer travels in that tile's first stage."""
    if extent.table is None or not staging.claims_tiles:
        return index + gl.num_programs(0)
    else:
        earlier = gl.atomic_add(extent.table.claims, 1, sem="relaxed")
        gl.store(extent.table.claims, 0, earlier == tiles - 1)  # the last one, for the table's next product
        stage, index = taken % staging.stages, gl.num_programs(0) + earlier
        mbarrier.wait(ring.free.index(stage), taken // staging.stages & 1 ^ 1)
        ring.next_tile.index(stage).store(gl.full((1,), index, gl.int32, _one_value(gl.num_warps())))
        return index


@gluon.jit
def learn_next(index: tl.tensor, ring: Ring, taken: tl.tensor, staging: Staging) -> tl.tensor:
    """A consumer's, as it starts a tile."""
    if not staging.claims_tiles:
        return index + gl.num_programs(0)
    else:
        stage = taken % staging.stages
        mbarrier.wait(ring.ready.index(stage), taken // staging.stages & 1)
        return gl.max(ring.next_tile.index(stage).load(_one_value(gl.num_warps())), 0)


@gluon.constexpr_function
def _one_value(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])
