"""One token through int8 experts on a CPU, which is what decoding does.

Each expert's weights flush the CPU's caches, so whatever runs between the matmuls runs cold. There a
small PyTorch call costs about 25 us, and the general twin spends longer in those than in its matmuls. NumPy's
cost a third as much. The arithmetic is the same, step for step, except in `_rounded_sums`.
"""

from typing import cast

import numpy
import torch

from tilework.formats.eight_bits import LARGEST_CODES, SMALLEST_SCALE
from tilework.moe.weights import ExpertWeights, Projection
from tilework.ops.gemm.twin import HAS_INT8_DOT, unpair
from tilework.pointwise import Program
from tilework.runtime import private

_HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2" and not HAS_INT8_DOT
_VECTOR = 16  # `weight_int8pack_mm` reads up to this many elements at once, even past a row's end


def suits(experts: ExpertWeights) -> bool:
    """`_int_mm` misreads a matrix of a single row or column, so those take the general twin."""
    return (
        not experts.is_adapted
        and all(
            weight.inputs == torch.int8
            and weight.kind.scaling(weight).group_size is None  # type: ignore[union-attr]
            and weight.codes.is_contiguous()
            and min(weight.shape[1:]) > 1
            for weight in (experts.gate_up.weight, experts.down.weight)
        )
    )


def sum_routes(
    x: torch.Tensor, experts: ExpertWeights, weights: torch.Tensor, chosen: list[int]
) -> torch.Tensor:
    """For `x` [1, hidden] and `weights` [1, k], in float32. Every chosen expert exists."""
    ids, may_round = numpy.array(chosen), _HAS_ONLY_AVX2 and x.dtype == torch.bfloat16
    with numpy.errstate(all="ignore"):  # overflow in silence, as PyTorch does
        inputs = _array(x)
        if experts.gate_up.smooth is not None:
            inputs = inputs * _by_route(experts.gate_up.smooth, ids)
        projected = _project(inputs, experts.gate_up, chosen, ids, may_round)
        parts = [torch.from_numpy(part) for part in unpair(projected, experts.pairing)]
        activations = Program.parse(experts.activation)(*parts)
        if experts.down.smooth is not None:
            activations = torch.from_numpy(_array(activations) * _by_route(experts.down.smooth, ids))
        outputs = _project(_array(activations.to(x.dtype)), experts.down, chosen, ids, may_round)
        return torch.from_numpy((outputs * _array(weights).T).sum(0, keepdims=True))


def _project(
    inputs: numpy.ndarray, projection: Projection, chosen: list[int], ids: numpy.ndarray, may_round: bool
) -> numpy.ndarray:
    """`inputs` has a row for each route, or one for all."""
    weight, bias = projection.weight.codes, projection.bias
    codes, scales = _quantize(inputs)
    sums = _rounded_sums if may_round and codes.shape[1] % _VECTOR == 0 else _exact_sums
    projected = sums(codes, weight, chosen) * scales
    projected *= _by_route(cast(torch.Tensor, projection.weight.scale), ids).reshape(projected.shape)
    return projected if bias is None else projected + _by_route(bias, ids)


def _exact_sums(codes: numpy.ndarray, weight: torch.Tensor, chosen: list[int]) -> numpy.ndarray:
    columns = [torch.from_numpy(column) for column in codes.reshape(*codes.shape, 1)]
    # With the weight on the left, oneDNN reads it up to a third faster.
    sums = [
        private.int_mm(weight[expert], columns[route % len(columns)]).numpy()
        for route, expert in enumerate(chosen)
    ]
    return numpy.concatenate(sums, dtype=numpy.float32).reshape(len(chosen), -1)


def _rounded_sums(codes: numpy.ndarray, weight: torch.Tensor, chosen: list[int]) -> numpy.ndarray:
    """Sums rounded to bf16, like those of bf16 experts. With only AVX2, this is three times as fast."""
    rows = torch.from_numpy(codes).bfloat16().split(1)
    ones = torch.ones(weight.shape[1], dtype=torch.bfloat16)
    sums = [
        private.weight_int8pack_mm(rows[route % len(rows)], weight[expert], ones)
        for route, expert in enumerate(chosen)
    ]
    return _array(torch.cat(sums))


def _quantize(values: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """`peaks - peaks` makes the scale NaN for a row with NaN or infinity, and so all of its products."""
    peaks = numpy.abs(values).max(1, keepdims=True)
    scales = numpy.maximum(peaks / LARGEST_CODES[torch.int8], SMALLEST_SCALE)
    return numpy.rint(values / scales).astype(numpy.int8, order="C"), scales + (peaks - peaks)


def _by_route(table: torch.Tensor, ids: numpy.ndarray) -> numpy.ndarray:
    return _array(table) if table.ndim == 1 else _array(table)[ids]


def _array(tensor: torch.Tensor) -> numpy.ndarray:
    tensor = tensor if tensor.dtype == torch.float32 else tensor.float()
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
