"""The backward pass of `gemm` and `grouped_gemm`, as more of the same products.

The accumulator is not kept. Where the epilogue's derivative needs it, the product runs again with that
derivative as its epilogue.
"""

import functools
from typing import Any

import torch

from tilework.formats import Packed
from tilework.ops.gemm.outer import grouped_outer
from tilework.pointwise import one_result
from tilework.runtime.checks import FLOATS
from tilework.runtime.gradients import Backward


def gemm_gradients(call: Backward) -> dict[str, Any] | str:
    given, (upstream,) = call.arguments, call.grads
    a, b, offsets = given.a, given.b, given.offsets
    if isinstance(b, Packed):
        return "a quantised Weight"
    if a.dtype not in FLOATS or given.a_scale is not None or given.b_scale is not None:
        return "quantised or scaled factors"
    if given.epilogue and not given.derivative:
        return "an epilogue whose derivative was not traced"
    parts = 2 if given.gated else 1

    def multiply(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return call.operator(left, right, offsets, "", "", [], False, None, None, a.dtype, False)[0]

    @functools.cache
    def rerun(text: str, dtype: torch.dtype) -> torch.Tensor:
        operands = [*given.operands, upstream]
        return call.operator(a, b, offsets, text, "", operands, given.gated, None, None, dtype, False)[0]

    def of_argument(place: int, dtype: torch.dtype) -> torch.Tensor:
        """The gradient of one of the epilogue's arguments, with the result's shape."""
        if not given.epilogue:
            return upstream.to(dtype)
        program = one_result(given.derivative, place)
        # The upstream gradient passes through, unless rows after the last group must be zeroed by a rerun.
        if program.results == (len(program.inputs) - 1,) and (offsets is None or place < parts):
            return upstream.to(dtype)
        return rerun(program.text, dtype)

    @functools.cache
    def ends() -> torch.Tensor:
        return offsets.clamp(0, a.shape[0]).cummax(0).values.int()

    def outer(left: torch.Tensor, right: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return grouped_outer(left, right, ends(), like)

    def of_operand(place: int, operand: torch.Tensor) -> torch.Tensor:
        gradient = of_argument(parts + place, torch.float32)
        if offsets is not None and operand.ndim == 3:
            gradient = outer(gradient.new_ones(a.shape[0], 1), gradient, gradient)
        return gradient.sum_to_size(operand.shape)

    found: dict[str, Any] = {}
    if call.wanted & {"a", "b"}:
        halves = [of_argument(part, a.dtype) for part in range(parts)]
        sums = torch.cat(halves, 1) if given.gated else _with_rows(halves[0])
        if "a" in call.wanted:
            found["a"] = multiply(sums, b.mT)
        if "b" in call.wanted:
            found["b"] = multiply(a.mT, sums) if offsets is None else outer(a, sums, b)
    found["operands"] = [
        of_operand(place, operand) if place in call.wanted_places.get("operands", ()) else None
        for place, operand in enumerate(given.operands)
    ]
    return found


def _with_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Materialise a broadcast gradient, as from `sum()`: zero strides rule out vector loads and TMA."""
    return matrix.contiguous() if 0 in matrix.stride() else matrix
