"""OpenAI's triton_kernels 3.5.1, in floats and MXFP4. vLLM ships it, and runs gpt-oss on it."""

import contextvars
import importlib
from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights, interleaved
from tilework.bench.layer.choosing import at_its_best

# Its own choice, which is persistent and uses TMA wherever there are tiles enough, and its plain kernel.
_CONSTRAINTS: tuple[dict[str, int], ...] = ({}, {"is_persistent": False, "split_k": 1})

Projection = tuple[Any, Any]  # weights as [E, inputs, outputs], and their PrecisionConfig if they have one


def import_triton_kernels() -> None:
    from vllm.utils import import_utils

    import_utils.import_triton_kernels()  # gives vLLM's copy its usual name, unless another is installed
    importlib.import_module("triton_kernels.matmul_ogs")


def build_triton_kernels(shape: Shape, weights: Weights) -> Layer:
    if shape.k & (shape.k - 1):
        raise ValueError("its routing takes only a k that is a power of two")
    import_triton_kernels()
    return (_in_floats if torch.is_tensor(weights.down) else _in_mxfp4)(shape, weights)


def _in_floats(shape: Shape, weights: Weights) -> Layer:
    from triton_kernels.matmul_ogs_details import opt_flags

    layer = _layer(shape, weights, (interleaved(weights.gate_up).mT, None), (weights.down.mT, None))

    def run(x: torch.Tensor, logits: torch.Tensor, constraints: dict[str, int]) -> torch.Tensor:
        opt_flags.reset_opt_flags_constraints()
        opt_flags.update_opt_flags_constraints(constraints)
        try:
            # The persistent kernel sets Triton's allocator, which a context of its own keeps from the others.
            return contextvars.copy_context().run(layer, x, logits)
        finally:
            opt_flags.reset_opt_flags_constraints()

    return at_its_best(run, lambda tokens: _CONSTRAINTS, shape, "triton-kernels")


def _in_mxfp4(shape: Shape, weights: Weights) -> Layer:
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    def swizzled(codes: torch.Tensor, scale: torch.Tensor) -> Projection:
        stack, flex, scales = mxfp4_utils._swizzle_mxfp4(codes, scale)  # also sets vLLM's constraints
        return stack, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))

    first = swizzled(interleaved(weights.gate_up.codes), interleaved(weights.gate_up.scale))
    return _layer(shape, weights, first, swizzled(weights.down.codes, weights.down.scale))


def _layer(shape: Shape, weights: Weights, first: Projection, second: Projection) -> Layer:
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    (gate_up, gate_up_precision), (down, down_precision) = first, second
    # Its activation multiplies by `up + 1`, which a bias undoes, and clamps, here at a limit out of reach.
    swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, 1e4), 2)
    bias = torch.tensor([0.0, -1.0], device=weights.down.device).repeat(shape.experts, shape.intermediate)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        routes, gather, scatter = routing(logits, shape.k)
        hidden = matmul_ogs(
            x, gate_up, bias, routes, gather, None, gate_up_precision, fused_activation=swiglu
        )
        hidden = hidden.view(-1, shape.intermediate)
        out = matmul_ogs(hidden, down, None, routes, None, scatter, down_precision, gammas=routes.gate_scal)
        return out.view_as(x)

    return layer
