"""The producer's side of the ring. `hopper/pipeline.py` explains `taken` and the mbarriers' phases.

TMA brings b's codes as they are stored, and cp.async the rows of a that exist. Rows of scales are too short
and too unevenly aligned for either, so the producer's threads load those, and convert each once for all the
lanes that will use it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from tilework.ops.gemm.common.arguments import Extent, Factors, Tile, Tiling, Window
from tilework.ops.gemm.common.partitioner import locate, open_window
from tilework.ops.gemm.hopper import releases
from tilework.ops.gemm.hopper.arguments import GROUP_THREADS
from tilework.ops.gemm.hopper.decoding.arguments import PAIRED, TAIL, Ring, Staging, Table
from tilework.ops.gemm.hopper.epilogue import prefetch

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_ring(factors: Factors, b_map: tl.tensor_descriptor, tiling: Tiling, staging: Staging) -> Ring:
    stages: gl.constexpr = staging.stages
    dtype: gl.constexpr = factors.a.pointer.dtype.element_ty
    chunks: gl.constexpr = stages * staging.chunks
    a = gl.allocate_shared_memory(dtype, [chunks, staging.rows, staging.chunk], staging.a_layout)
    tail = (
        gl.allocate_shared_memory(dtype, [chunks, TAIL, staging.chunk], staging.a_layout)
        if staging.has_tail
        else a
    )
    b = gl.allocate_shared_memory(
        b_map.dtype, [stages * staging.boxes, tiling.columns, b_map.block_shape[4]], staging.b_layout
    )
    # The compiler drops a table that is not used.
    entries = gl.allocate_shared_memory(
        gl.int16, [stages, tiling.columns, staging.entries_in_step or 1], _PLAIN
    )
    of_scales: gl.constexpr = gl.float32 if staging.summed else dtype
    scales = gl.allocate_shared_memory(
        of_scales, [stages, tiling.columns, staging.scales_in_step or 1], _PLAIN
    )
    peaks = gl.allocate_shared_memory(gl.int32, [stages, 4], _FLAT)
    ready = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    # One thread arrives with TMA's expected bytes, one after the tables, and each after its cp.async.
    tables: gl.constexpr = 1 if staging.entries_in_step + staging.scales_in_step > 0 else 0
    for stage in gl.static_range(stages):
        mbarrier.init(ready.index(stage), count=1 + tables + GROUP_THREADS)
        mbarrier.init(free.index(stage), count=staging.consumers)
    fence_async_shared()
    return Ring(a, tail, b, entries, scales, peaks, ready, free)


@gluon.jit
def stage_and_phase(taken: tl.tensor, staging: Staging) -> tuple[tl.tensor, tl.tensor]:
    rounds = (taken.to(gl.uint32) // staging.stages).to(gl.int32)
    return taken - rounds * staging.stages, rounds & 1


@gluon.jit
def load_tile(
    ring: Ring,
    taken: tl.tensor,
    factors: Factors,
    extent: Extent,
    tile: Tile,
    entries: Table,
    scales: Table,
    b_map: tl.tensor_descriptor,
    tiling: Tiling,
    staging: Staging,
) -> None:
    """The producer's K loop for one tile."""
    ROWS: gl.constexpr = gl.SliceLayout(1, staging.gather_layout)
    ks = gl.arange(0, tiling.depth, gl.SliceLayout(0, staging.gather_layout))
    window = open_window(extent, tile, gl.arange(0, staging.rows, ROWS), ks)
    if staging.has_tail:
        tail = open_window(extent, tile, staging.rows + gl.arange(0, TAIL, ROWS), ks)
    for step in range(tile.first_step, tile.end_step):
        stage, phase = stage_and_phase(taken + step - tile.first_step, staging)
        k, ready = step * tiling.depth, ring.ready.index(stage)
        # These are in flight while the producer waits.
        raw_entries = _load_table(entries, factors, extent, tile, step, tiling)
        raw_scales = _load_table(scales, factors, extent, tile, step, tiling)
        mbarrier.wait(ring.free.index(stage), phase ^ 1)
        _load_b(ring, stage, step, factors, extent, tile, b_map, staging)
        _load_a(ring.a, stage, factors, window, k, ks[None, :], staging)
        if staging.has_tail:
            _load_a(ring.tail, stage, factors, tail, k, ks[None, :], staging)
        async_copy.mbarrier_arrive(ready, increment_count=False)
        if staging.entries_in_step + staging.scales_in_step > 0:
            _store_tables(ring, stage, raw_entries, raw_scales, staging)


@gluon.jit
def _load_a(
    chunks: tl.tensor,
    stage: tl.tensor,
    factors: Factors,
    window: Window,
    k: tl.tensor,
    ks: tl.tensor,
    staging: Staging,
) -> None:
    shape: gl.constexpr = [staging.stages, chunks.shape[1], ks.shape[1]]
    stages = releases.reinterpret(chunks, chunks.dtype, shape, staging.a_layout)
    live = window.live_rows
    if not factors.whole_steps:
        live &= ks < factors.depth - k
    releases.pointer_load(stages.index(stage), locate(factors.a, window, ks) + k, live)


@gluon.jit
def _load_b(
    ring: Ring,
    stage: tl.tensor,
    step: tl.tensor,
    factors: Factors,
    extent: Extent,
    tile: Tile,
    b_map: tl.tensor_descriptor,
    staging: Staging,
) -> None:
    """`b_map` is [groups, blocks, 2, 8, K], so gated pairs arrive 8 rows apart."""
    shape: gl.constexpr = [ring.b.shape[0]] + b_map.block_shape  # noqa: RUF005 (Triton has no unpacking)
    boxes = releases.reinterpret(ring.b, b_map.dtype, shape, b_map.layout)
    in_plane: gl.constexpr = staging.boxes // factors.planes
    block = tile.first_column // (2 * PAIRED if extent.pairing == "none" else PAIRED)
    mbarrier.expect(
        ring.ready.index(stage), staging.boxes * ring.b.shape[1] * ring.b.shape[2] * b_map.dtype.itemsize
    )
    for box in gl.static_range(staging.boxes):
        start = (step * in_plane + box % in_plane) * ring.b.shape[2]
        if factors.planes > 1:  # a last step may run into the next plane, where a is zero
            start += box // in_plane * factors.b_length
        target = boxes.index(stage * staging.boxes + box)
        releases.tma_load(b_map, [tile.group, block, 0, 0, start], ring.ready.index(stage), target)


@gluon.jit
def _rows_of(table: Table, extent: Extent, tile: Tile, tiling: Tiling) -> tl.tensor:
    """Where each of the tile's columns starts in a table, in the order of b's stage."""
    places = gl.arange(0, tiling.columns, gl.SliceLayout(1, table.layout))
    if extent.pairing == "none":
        columns = gl.minimum(tile.first_column + places, extent.columns - 1)
    else:
        pairs = tile.first_column + places // (2 * PAIRED) * PAIRED + places % PAIRED
        pairs, is_up = gl.minimum(pairs, extent.columns - 1), places // PAIRED % 2
        columns = pairs + is_up * extent.columns if extent.pairing == "halves" else 2 * pairs + is_up
    group = table.pointer + tl.cast(tile.group, gl.int64) * table.group_stride * table.vector
    return group + columns // table.columns * table.column_stride * table.vector


@gluon.jit
def _load_table(
    table: Table, factors: Factors, extent: Extent, tile: Tile, step: tl.tensor, tiling: Tiling
) -> tl.tensor:
    if table.depth == 0:
        return 0
    else:
        first = step // (table.depth * table.in_step // tiling.depth) * table.in_step
        blocks = first + gl.arange(0, table.in_step, gl.SliceLayout(0, table.layout))[None, :]
        pointers = _rows_of(table, extent, tile, tiling)[:, None] + blocks * table.block_stride
        if factors.whole_steps:
            return gl.load(pointers)
        else:
            return gl.load(pointers, blocks < table.length * table.vector, other=0)


@gluon.jit
def warm_table(table: Table, extent: Extent, tile: Tile, tiling: Tiling) -> None:
    """Prefetch a tile's first values into L2, since the producer stalls until they arrive."""
    if table.depth > 0:
        prefetch(_rows_of(table, extent, tile, tiling))


@gluon.jit
def _store_tables(
    ring: Ring, stage: tl.tensor, entries: tl.tensor, scales: tl.tensor, staging: Staging
) -> None:
    if staging.entries_in_step:
        prepared = staging.prepare(entries, ring.a.dtype)
        ring.entries.index(stage).store(prepared[0].to(gl.int16, bitcast=True))
        if len(prepared) > 1:
            scales = prepared[1]
    if staging.careful is not None:  # each warp finds its own, which takes no barrier
        layout: gl.constexpr = entries.type.layout
        in_warp: gl.constexpr = min(layout.threads_per_warp[0] * entries.shape[1], entries.numel // 4)
        by_warp = entries.to(gl.int32).reshape(entries.numel // (4 * in_warp), 4, in_warp)
        ring.peaks.index(stage).store(gl.max(gl.max(by_warp, 0), 1))
    if staging.scales_in_step:
        ring.scales.index(stage).store((scales.to(gl.float32) * staging.factor).to(ring.scales.dtype))
    releases.barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring.ready.index(stage))
