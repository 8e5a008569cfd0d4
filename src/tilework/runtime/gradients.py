"""Join an operator's gradient rule to autograd. A gradient that the rule does not give raises in backward."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten


class Backward(NamedTuple):
    """What a rule is given."""

    operator: Any
    arguments: Any  # as attributes, named as in the Problem
    kept: list[torch.Tensor]  # the results that exist only for this, or that have no gradient
    grads: list[Any]  # of the other results; None for one that was not used
    wanted: set[str]  # the arguments that need a gradient
    wanted_places: dict[str, set[int]]  # and in an argument that is a list, which of its tensors do


class Rule(NamedTuple):
    # The gradients by argument, or else what it is about the call that has none.
    gradients: Callable[[Backward], dict[str, Any] | str]
    results: int | None = None  # how many of the first have gradients, if not all


def wants_gradients(*values: object) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(each, torch.Tensor) and each.requires_grad for each in values
    )


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """What autocast wants products in on this tensor's device, if it is on."""
    if not torch._C._is_any_autocast_enabled() or tensor.device.type not in ("cpu", "cuda"):
        return None
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def refuse_second_derivatives(operator: str) -> None:
    """Call it in a backward pass, where grad mode is on only under `create_graph`."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{operator} has no second derivatives; use create_graph=False.")


def refuse_tangents(operator: str, tensors: list[torch.Tensor]) -> None:
    """PyTorch would take a missing forward-mode rule for a derivative of zero."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in tensors
    ):
        raise NotImplementedError(f"{operator} has no forward-mode derivative; detach its inputs.")


def register_gradients(operator: Any, name: str, fields: Sequence[str], rule: Rule | None) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        ctx.wanted = [tree_map(_Wanted.of, value) if _holds_tensors(value) else None for value in inputs]
        if rule is not None:
            ctx.set_materialize_grads(False)
            kept = output[rule.results or len(output) :]
            ctx.mark_non_differentiable(*kept)
            leaves, ctx.structure = tree_flatten((list(inputs), list(kept)))
            ctx.leaves = [_SAVED if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            ctx.save_for_backward(*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)))

    def backward(ctx: Any, grads: list[Any]) -> tuple[Any, ...]:
        refuse_second_derivatives(name)
        given = next((grad for grad in grads if grad is not None), None)
        if given is None:
            return tuple(tree_map(lambda _: None, ctx.wanted))
        found: dict[str, Any] | str = ""
        if rule is not None:
            saved = iter(ctx.saved_tensors)
            leaves = [next(saved) if leaf is _SAVED else leaf for leaf in ctx.leaves]
            inputs, kept = tree_unflatten(leaves, ctx.structure)
            needs = zip(fields, ctx.wanted, strict=True)
            places = {
                field: {at for at, each in enumerate(tree_flatten(need)[0]) if each} for field, need in needs
            }
            wanted = {field for field in places if places[field]}
            arguments = SimpleNamespace(**dict(zip(fields, inputs, strict=True)))
            with torch._C._DisableAutocast():
                found = rule.gradients(
                    Backward(operator, arguments, kept, grads[: rule.results], wanted, places)
                )

        results = []
        for field, need in zip(fields, ctx.wanted, strict=True):
            gradient, subject = (None, found) if isinstance(found, str) else (found.get(field), field)
            results.append(_as_wanted(need, gradient, (given, name, subject)))
        return tuple(results)

    torch.library.register_autograd(name, backward, setup_context=remember)


def _as_wanted(need: Any, gradient: Any, refusal: tuple[torch.Tensor, str, str]) -> Any:
    if isinstance(need, list):
        return [_as_wanted(*pair, refusal) for pair in zip(need, gradient or [None] * len(need), strict=True)]
    if need is None:
        return None
    return (
        _missing_gradient(*refusal, need.shape, need.dtype) if gradient is None else gradient.to(need.dtype)
    )


# An operator, so that it raises when backward runs and not when torch.compile traces it.
@torch.library.custom_op("tilework::missing_gradient", mutates_args=())
def _missing_gradient(
    grad: torch.Tensor, operator: str, subject: str, shape: list[int], dtype: torch.dtype
) -> torch.Tensor:
    raise NotImplementedError(
        f"{operator} has no backward pass{subject and ' for '}{subject}; "
        "detach its inputs, or train with another implementation."
    )


@_missing_gradient.register_fake
def _(grad: torch.Tensor, operator: str, subject: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return grad.new_empty(shape, dtype=dtype)


_SAVED = object()  # stands for a tensor that autograd holds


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
