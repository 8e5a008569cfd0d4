"""Make backward raise for an operator that has no gradient, so that none is dropped in silence."""

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map, tree_map_only


# An operator, so that it raises when backward runs and not when torch.compile traces it.
@torch.library.custom_op("tilework::missing_gradient", mutates_args=())
def _missing_gradient(
    grad: torch.Tensor, operator: str, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    raise NotImplementedError(
        f"{operator} has no backward pass; detach its inputs, or train with another implementation."
    )


@_missing_gradient.register_fake
def _(grad: torch.Tensor, operator: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return grad.new_empty(shape, dtype=dtype)


def refuse_gradients(operator: str) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        ctx.inputs = [tree_map(_Wanted.of, value) if _holds_tensors(value) else None for value in inputs]

    def backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
        def refuse(wanted: _Wanted) -> torch.Tensor:
            return _missing_gradient(grads[0], operator, wanted.shape, wanted.dtype)

        return tuple(tree_map_only(_Wanted, refuse, ctx.inputs))

    torch.library.register_autograd(operator, backward, setup_context=remember)


def refuse_tangents(operator: str, tensors: list[torch.Tensor]) -> None:
    """PyTorch would take a missing forward-mode rule for a derivative of zero."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    ):
        raise NotImplementedError(f"{operator} has no forward-mode derivative; detach its inputs.")


class _Wanted:
    """The shape and dtype of a gradient that autograd will ask for."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype = list(tensor.shape), tensor.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Wanted | None":
        return cls(tensor) if tensor.requires_grad else None


def _holds_tensors(value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, torch.Tensor) for part in parts)
