"""Refuse, by name, the options that Tilework does not have."""

import torch


def require(name: str, value: object, supported: object) -> None:
    if isinstance(value, torch.Tensor) or value != supported:
        given = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
        raise ValueError(f"{name} is {given}, which Tilework does not support; pass {supported!r}.")
