"""From offsets on the device to a table of tiles, and zeros for the rows that no product writes."""

from collections.abc import Iterator

import triton
import triton.language as tl

from tilework.ops.gemm.product import Product
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.sizes import power_of_two
from tilework.tile.fill import Region, blocks_to_clear, clear_rows, region
from tilework.tile.scan import running_max
from tilework.tile.table import TileTable, tile_table, write_count, write_tiles

_TILES_AT_ONCE = tl.constexpr(128)


def table_launches(
    product: Product, offsets: Buffer, tile_height: int, gpu: Gpu, first: int | None = None
) -> Iterator[Launch]:
    """With `first`, the product has only the groups from that one on, and leaves all other rows alone."""
    clears, groups = first is None and not product.accumulate, product.groups + (first or 0)
    arguments = {
        "offsets": offsets,
        "offset_stride": offsets.strides[0],
        "first": None if first is None else Varying(first),
        "groups": groups,
        "table": tile_table(product.rows, product.groups, tile_height),
        "out": _out(product) if clears else None,
        "rows": Varying(product.rows),
        "BINS": power_of_two(offsets.numel),
    }
    yield Launch("list tiles", table_kernel, product.groups + (gpu.processors if clears else 0), arguments)


def clearing_launches(product: Product, gpu: Gpu) -> Iterator[Launch]:
    out = _out(product)
    yield Launch(f"clear for {product.name}", clear_kernel, blocks_to_clear(out, gpu), {"out": out})


def _out(product: Product) -> Region:
    out = product.out.buffer
    return region(out.view((product.rows, product.columns), out.strides[1:]))


@triton.jit
def table_kernel(
    offsets: tl.tensor,
    offset_stride: tl.tensor,
    first: tl.tensor,
    groups: tl.tensor,
    table: TileTable,
    out: Region,
    rows: tl.tensor,
    BINS: tl.constexpr,
) -> None:
    """A block for each group lists its tiles. Further blocks clear the rows after the last group."""
    block, bins = tl.program_id(0), tl.arange(0, BINS)
    own = block if first is None else first + block
    ends = _valid_offsets(offsets + bins * offset_stride, bins < groups, rows)
    if own < groups:
        starts = _valid_offsets(offsets + (bins - 1) * offset_stride, (bins > 0) & (bins <= groups), rows)
        counts = tl.cdiv(ends - starts, table.height)
        if first is not None:
            counts = tl.where(bins < first, 0, counts)
        start, end = tl.sum(tl.where(bins == own, starts, 0)), tl.sum(tl.where(bins == own, ends, 0))
        earlier = tl.sum(tl.where(bins < own, counts, 0))
        count = tl.cdiv(end - start, table.height)
        for done in range(0, count, _TILES_AT_ONCE):
            tiles = done + tl.arange(0, _TILES_AT_ONCE)
            write_tiles(table, earlier + tiles, block, start + tiles * table.height, end, tiles < count)
        write_count(table, tl.sum(counts))
    elif out is not None:
        clear_rows(out, tl.max(ends), rows, block - groups, tl.num_programs(0) - groups)


@triton.jit
def clear_kernel(out: Region) -> None:
    clear_rows(out, 0, out.rows, tl.program_id(0), tl.num_programs(0))


@triton.jit
def _valid_offsets(pointers: tl.tensor, exists: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Checking offsets on the host would synchronise, so clamp them to the rows and make them ascend."""
    bounded = tl.minimum(tl.maximum(tl.load(pointers, exists, other=0), 0), rows).to(tl.int32)
    return running_max(bounded)
