"""How spans are shared among blocks and warps, and how often each is read."""

from dataclasses import dataclass

from tilework.ops.quant.problem import Quantization
from tilework.runtime.checks import check_choice, check_power_of_two
from tilework.runtime.gpu import Gpu
from tilework.runtime.policy import Policy
from tilework.runtime.sizes import clamp, power_of_two

_IN_LANE = 32  # elements: four vectors of x on the way, and few enough registers for a full processor
_MOST_WARPS = 16


@dataclass(frozen=True)
class QuantPolicy(Policy):
    pipeline: str  # "warp_per_row" and "block_per_row" read a row once, "two_pass" twice
    rows: int  # in a block; with groups, each group counts as a row
    warps: int
    chunk: int = 4096  # columns that "two_pass" holds at once

    def check(self) -> None:
        check_choice("pipeline", self.pipeline, ("warp_per_row", "block_per_row", "two_pass"))
        check_power_of_two("rows", self.rows, 1, 1024)
        check_power_of_two("warps", self.warps, 1, _MOST_WARPS)
        check_power_of_two("chunk", self.chunk, 16, 2**16)


def choose_quant_policy(work: Quantization, gpu: Gpu) -> QuantPolicy:
    width, in_warp = power_of_two(work.span), _IN_LANE * gpu.lanes
    if width > _MOST_WARPS * in_warp:
        return QuantPolicy("two_pass", rows=1, warps=8, chunk=8 * in_warp)
    if work.spans < gpu.processors:  # the time is one block's, so spread its work thinly
        return QuantPolicy("block_per_row", rows=1, warps=clamp(width // (8 * gpu.lanes), 1, _MOST_WARPS))
    if 2 * width > in_warp:
        if width >= 4 * in_warp:  # measured: 8 warps for 4096 columns, 4 for 8192 and 8 for 16384
            return QuantPolicy("block_per_row", rows=1, warps=4 if width == 8 * in_warp else 8)
        return QuantPolicy("block_per_row", rows=4 * in_warp // width, warps=4)
    return QuantPolicy("warp_per_row", rows=4 * clamp(in_warp // (2 * width), 1, gpu.lanes), warps=4)
