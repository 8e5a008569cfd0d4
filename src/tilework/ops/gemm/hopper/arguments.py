"""The named groups that only the Hopper kernel needs."""

from typing import NamedTuple

import triton.language as tl

CONSUMER_ROWS = tl.constexpr(64)  # a warpgroup's share of a tile: the M of one wgmma
GROUP_WARPS = tl.constexpr(4)
GROUP_THREADS = tl.constexpr(128)
# A 256-column accumulator takes 128 registers a thread, leaving room for a partial sum half as wide.
PROMOTED_COLUMNS = tl.constexpr(128)


class Box(NamedTuple):
    """A matrix in shared memory, in the order that it has in global memory."""

    rows: tl.constexpr
    columns: tl.constexpr
    layout: tl.constexpr
    transposed: bool  # stored column-major, so wgmma reads it transposed


class Staging(NamedTuple):
    """How a block uses its shared memory and its registers."""

    a: Box  # one consumer's rows
    b: Box
    out: Box  # one consumer's slice
    stages: tl.constexpr
    out_slots: tl.constexpr
    # For each of the epilogue's operands, whether it is read 16 bytes a thread and then shuffled.
    shuffled: tuple[bool, ...]
    accumulator_layout: tl.constexpr
    gather_layout: tl.constexpr
    store_layout: tl.constexpr  # each thread has 16 consecutive bytes of out
    producer_warps: tl.constexpr
    producer_registers: tl.constexpr
    consumer_registers: tl.constexpr
    claims_tiles: bool  # as `schedule.py` describes
    shuffles_kept: bool  # what is kept for a backward pass leaves through shared memory
    copies_scales: bool  # the producer brings block scales. Otherwise the consumers load them
    fetches_early: bool  # the first slice's operands are loaded before a promoted K loop
    gathers: bool  # a factor arrives by cp.async, not by TMA
    promotes: bool  # each step's fp8 sum is added to fp32 registers


class Ring(NamedTuple):
    """Stages of a and b. Each has one mbarrier that says it is ready, and one that says it is free."""

    a: tl.tensor
    b: tl.tensor
    a_scales: tl.tensor  # [stages, rows]
    b_scales: tl.tensor  # [stages, 2]
    next_tile: tl.tensor  # [stages, 1]
    ready: tl.tensor
    free: tl.tensor
