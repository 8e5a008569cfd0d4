"""Time the traced bias, GELU and residual beside the same epilogue written in Triton by hand."""

import functools
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import tilework as tw
from tilework.bench.gemm import CASES, _check, _inputs, bias_gelu_residual
from tilework.bench.timing import measure
from tilework.ops.gemm import problem


@triton.jit
def by_hand(acc, bias, residual):
    x = acc + bias
    return libdevice.fast_dividef(x, 1.0 + tl.exp2(x * (x * x * -0.10294324 - 2.3022082))) + residual


def placeholder(acc, bias, residual):
    """Its Plans are made with `by_hand` in its place."""
    return acc + bias - residual


def multiply(epilogue, a, b, *operands):
    return tw.gemm(a, b, epilogue=epilogue, operands=operands)


if __name__ == "__main__":
    for case in CASES["cuda"]:
        if case.kind == "fused":
            inputs = [_inputs(case, torch.device("cuda")) for _ in range(4)]
            with mock.patch.object(problem, "device_function", return_value=by_hand):
                multiply(placeholder, *inputs[0])
            epilogues = {"traced": bias_gelu_residual, "by hand": placeholder}
            contenders = {name: functools.partial(multiply, each) for name, each in epilogues.items()}
            for name, result in measure(contenders, inputs, check=_check(*inputs[-1])).items():
                print(*case[1:], name, result.failure or f"{result.microseconds:.1f} us")
