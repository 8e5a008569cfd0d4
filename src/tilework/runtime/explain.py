"""See what a call would launch, without running it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilework.runtime.gpu import Gpu, gpu_of, named_gpu
from tilework.runtime.operator import OPERATORS
from tilework.runtime.plan import Plan


def explain(operator: Callable[..., Any], *args: Any, gpu: str | None = None, **kwargs: Any) -> Plan:
    """Return the Plan of `operator(*args, **kwargs)`. Its `policy` can be edited and passed as `policy=`.

    The Plan is for the GPU that holds the tensors, or for the one that `gpu` names, such as "h100". With a
    name, the tensors may be anywhere, the meta device included.
    """
    try:
        with torch.no_grad(), _Planning(None if gpu is None else named_gpu(gpu)):
            operator(*args, **kwargs)
    except _Planned as planned:
        return planned.plan
    raise ValueError(f"operator is {operator!r}, which ran no Tilework operator; pass one such as tw.gemm.")


class _Planned(Exception):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan


class _Planning(TorchDispatchMode):
    """Stops at the first Tilework operator."""

    def __init__(self, gpu: Gpu | None) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in OPERATORS:
            return func(*args, **(kwargs or {}))
        device = next(leaf.device for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        gpu = self.gpu or (None if device.type == "meta" else gpu_of(device))
        if gpu is None:
            raise ValueError(
                f"The tensors are on {device}, where nothing is launched; pass gpu='h100' or another."
            )
        fills_out = not isinstance(args[0], str)
        raise _Planned(OPERATORS[func].plan(gpu, *(args if fills_out else ((), *args))))
