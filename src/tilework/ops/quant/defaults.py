"""The rules that choose a QuantPolicy. They were measured on an H100, with `tools/sweep_quant.py`."""

from tilework.ops.quant.policy import MOST_WARPS, QuantPolicy
from tilework.ops.quant.problem import MoeSmoothQuantProblem, Quantization, SmoothQuantProblem
from tilework.runtime.gpu import Gpu
from tilework.runtime.sizes import clamp, power_of_two

_IN_LANE = 32  # elements: four vectors of x on the way, and few enough registers for a full processor


def default_policy(problem: SmoothQuantProblem | MoeSmoothQuantProblem, gpu: Gpu) -> QuantPolicy:
    return choose_quant_policy(problem.quantization, gpu)


def choose_quant_policy(work: Quantization, gpu: Gpu) -> QuantPolicy:
    width, in_warp = power_of_two(work.span), _IN_LANE * gpu.lanes
    if width > MOST_WARPS * in_warp:
        return QuantPolicy("two_pass", rows=1, warps=8, chunk=8 * in_warp)
    if work.spans < gpu.processors:  # the time is one block's, so spread its work thinly
        return QuantPolicy("block_per_row", rows=1, warps=clamp(width // (8 * gpu.lanes), 1, MOST_WARPS))
    if 2 * width > in_warp:
        if width >= 4 * in_warp:  # measured: 8 warps for 4096 columns, 4 for 8192 and 8 for 16384
            return QuantPolicy("block_per_row", rows=1, warps=4 if width == 8 * in_warp else 8)
        return QuantPolicy("block_per_row", rows=4 * in_warp // width, warps=4)
    return QuantPolicy("warp_per_row", rows=4 * clamp(in_warp // (2 * width), 1, gpu.lanes), warps=4)
