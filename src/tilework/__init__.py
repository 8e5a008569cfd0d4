"""Composable Mixture-of-Experts kernels on PyTorch and Triton."""

from tilework.runtime.without_triton import importing_kernels

with importing_kernels():
    from tilework import extend as extend
    from tilework.formats.weight import Weight
    from tilework.moe import exported as _exported  # noqa: F401
    from tilework.moe.api import fused_moe, moe_layer
    from tilework.moe.calibration import Calibration
    from tilework.moe.experts import Experts
    from tilework.moe.low_rank import LowRank
    from tilework.moe.parallel import ExpertParallel
    from tilework.moe.policy import MoePolicy
    from tilework.ops.gemm.api import gemm, grouped_gemm
    from tilework.ops.gemm.policy import GemmPolicy
    from tilework.ops.quant.api import moe_smoothquant, smoothquant
    from tilework.ops.quant.policy import QuantPolicy
    from tilework.ops.reduce.api import multi_reduce
    from tilework.ops.reduce.policy import ReducePolicy
    from tilework.ops.reduce.reduction import Reduction
    from tilework.ops.routing.api import route, topk_softmax
    from tilework.ops.routing.policy import RoutingPolicy
    from tilework.ops.sorting.api import SortedRoutes, moe_sorting
    from tilework.ops.sorting.policy import SortingPolicy
    from tilework.runtime.explain import explain

__all__ = [
    "Calibration",
    "ExpertParallel",
    "Experts",
    "GemmPolicy",
    "LowRank",
    "MoePolicy",
    "QuantPolicy",
    "ReducePolicy",
    "Reduction",
    "RoutingPolicy",
    "SortedRoutes",
    "SortingPolicy",
    "Weight",
    "explain",
    "fused_moe",
    "gemm",
    "grouped_gemm",
    "moe_layer",
    "moe_smoothquant",
    "moe_sorting",
    "multi_reduce",
    "route",
    "smoothquant",
    "topk_softmax",
]
