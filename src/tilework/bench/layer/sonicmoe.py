"""SonicMoE's layer, with the tiles that were best for it on an H100 at 8192 tokens."""

from types import SimpleNamespace
from unittest import mock

import torch

from tilework.bench.layer.cases import Layer, Shape, Weights, interleaved

# Columns, ping-pong and the cluster's height. Each is the best of nine; its own tuner takes minutes a shape.
_FIRST, _SECOND = (256, False, 2), (256, False, 1)
_SECOND_BY_MODEL = {"olmoe": (192, True, 2), "dsv3": (192, True, 2)}


def build_sonicmoe(shape: Shape, weights: Weights) -> Layer:
    from quack import gemm_interface
    from sonicmoe import functional

    gate_up, down = interleaved(weights.gate_up).permute(1, 2, 0), weights.down.permute(1, 2, 0)
    first, second = _configs(*_FIRST), _configs(*_SECOND_BY_MODEL.get(shape.name, _SECOND))

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        gemm_interface.gemm_gated_tuned.configs, gemm_interface.gemm_tuned.configs = first, second
        stream = torch.cuda.current_stream().cuda_stream
        # It multiplies by the router itself, which no other contender is charged for.
        with mock.patch.object(functional, "F", SimpleNamespace(linear=lambda *_: logits)):
            return functional.moe_TC_softmax_topk_layer(
                x, logits.mT, gate_up, None, down, None, shape.k, stream, is_inference_mode_enabled=True
            )[0]

    return layer


def _configs(columns: int, pingpong: bool, cluster_rows: int) -> list[object]:
    from quack.autotuner import AutotuneConfig
    from quack.gemm_config import GemmConfig

    config = GemmConfig(128, columns, pingpong, is_dynamic_persistent=False, cluster_m=cluster_rows)
    return [AutotuneConfig(config=config)]
