"""The named groups that only the decoding kernel needs."""

from typing import Any, NamedTuple

import triton.language as tl

UNIT = tl.constexpr(64)  # columns of b in one wgmma, whose M they are
TAIL = tl.constexpr(16)  # the rows by which a tile of 144 exceeds a power of two
PAIRED = tl.constexpr(8)  # a thread holds rows r and r + 8 of wgmma's A, so those are one gated pair


class Table(NamedTuple):
    """Values [groups, columns of b, blocks of K]. Strides count vectors, which shows loads to be aligned."""

    pointer: Any = None  # a Buffer on the host
    group_stride: int | None = None
    column_stride: int | None = None
    block_stride: int | None = None  # in elements
    length: int | None = None  # blocks of K, in vectors
    vector: tl.constexpr = 1
    depth: tl.constexpr = 0  # the K of a block, or 0 if there is no table
    columns: tl.constexpr = 1  # of b, that share a value
    in_step: tl.constexpr = 0  # blocks
    layout: tl.constexpr = None  # of a step's values in the producer's registers


class Staging(NamedTuple):
    """How a block uses its shared memory and its registers."""

    stages: tl.constexpr
    consumers: tl.constexpr
    units: tl.constexpr  # of each consumer
    rows: tl.constexpr  # of a tile, without its tail
    has_tail: bool
    heights: tl.constexpr  # how many a tile may have. It takes the least that holds its rows
    chunk: tl.constexpr  # the K that is decoded at once
    chunks: tl.constexpr  # in a step
    boxes: tl.constexpr  # TMA boxes of b in a step
    entries_in_step: tl.constexpr  # of each column
    scales_in_step: tl.constexpr
    summed: tl.constexpr  # the K of a sum that a scale multiplies. With 0, any scales multiply the weights
    decode: Any  # `Fragments`' fields
    prepare: Any
    factor: tl.constexpr
    careful: Any
    largest: tl.constexpr
    a_layout: tl.constexpr
    b_layout: tl.constexpr
    gather_layout: tl.constexpr
    producer_registers: tl.constexpr
    consumer_registers: tl.constexpr
    looks_ahead: bool  # a step's first chunk is decoded during the last wgmma of the step before
    in_runs: bool  # a block takes consecutive tiles, instead of every n-th


class Ring(NamedTuple):
    """Stages of a, of b's codes, and of two tables. One mbarrier says that a stage is ready, one that it
    is free."""

    a: tl.tensor  # [stages * chunks, rows, chunk]
    tail: tl.tensor  # likewise
    b: tl.tensor  # [stages * boxes, columns, elements]
    entries: tl.tensor  # [stages, columns, blocks], for the decoder
    scales: tl.tensor  # likewise
    peaks: tl.tensor  # [stages, 4]: the largest value behind the entries, by the producer's warp
    ready: tl.tensor
    free: tl.tensor
