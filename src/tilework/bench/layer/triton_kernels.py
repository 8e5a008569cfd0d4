"""OpenAI's triton_kernels 3.5.1 in MXFP4, which vLLM ships and runs gpt-oss on."""

from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights


def build_triton_kernels(shape: Shape, weights: Weights) -> Layer:
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    def swizzled(codes: torch.Tensor, scale: torch.Tensor) -> tuple[Any, Any]:
        stack, flex, scales = mxfp4_utils._swizzle_mxfp4(codes, scale)
        from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # importable only after that call

        return stack, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))

    halves = weights.gate_up.codes, weights.gate_up.scale
    gate_up, first = swizzled(*(each.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for each in halves))
    down, second = swizzled(weights.down.codes, weights.down.scale)

    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    # Its activation multiplies by `up + 1`, which a bias undoes, and clamps, here at a limit out of reach.
    swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.0, 1e4), 2)
    bias = torch.tensor([0.0, -1.0], device=weights.down.device).repeat(shape.experts, shape.intermediate)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        routes, gather, scatter = routing(logits, shape.k)
        hidden = matmul_ogs(x, gate_up, bias, routes, gather, None, first, fused_activation=swiglu)
        hidden = hidden.view(-1, shape.intermediate)
        return matmul_ogs(hidden, down, None, routes, None, scatter, second, gammas=routes.gate_scal).view_as(
            x
        )

    return layer
