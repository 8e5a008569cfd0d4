"""How many launches a sort takes."""

from dataclasses import dataclass

from tilework.ops.sorting.problem import Sort
from tilework.runtime.checks import check_choice, check_power_of_two, check_range, check_type
from tilework.runtime.gpu import Gpu
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import ceil_div

LARGEST_CHUNK = 256  # all pairs of a chunk's routes are compared; past 128, they spill out of registers
# A launch costs about as much as every block reading this many more routes, or counts.
_MOST_RECOUNTED_ROUTES = 1024
_MOST_SUMMED_COUNTS = 2**12
_MOST_ROUTES_IN_SHORT_CHUNKS = 2**15  # beyond, there are more chunks than the scan takes at once


@dataclass(frozen=True)
class SortingPolicy(Policy):
    pipeline: str  # "recount" (one launch), "sum_counts" (two) or "read_scan" (three)
    chunk: int  # routes that a block places
    warps: int

    def check(self) -> None:
        check_choice("pipeline", self.pipeline, ("recount", "sum_counts", "read_scan"))
        check_type("chunk", self.chunk, int)
        check_range("chunk", self.chunk, 1, LARGEST_CHUNK)
        check_power_of_two("warps", self.warps, 1, 16)


def choose_sorting_policy(sort: Sort, gpu: Gpu) -> SortingPolicy:
    if sort.routes <= _MOST_RECOUNTED_ROUTES:
        return SortingPolicy("recount", chunk=32, warps=4)
    policy = policy_for_counted_chunks(sort, chunk=128)
    if policy.pipeline == "read_scan" and sort.routes <= _MOST_ROUTES_IN_SHORT_CHUNKS:
        return SortingPolicy("read_scan", chunk=64, warps=2)
    return policy


def policy_for_counted_chunks(sort: Sort, chunk: int) -> SortingPolicy:
    few_counts = ceil_div(sort.routes, chunk) * sort.bins <= _MOST_SUMMED_COUNTS
    return SortingPolicy("sum_counts" if few_counts else "read_scan", chunk, warps=4)
