"""The product in PyTorch."""

from collections.abc import Sequence

import torch


def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The accumulator of a @ b. For speed, that of bf16 factors is rounded to bf16."""
    if a.dtype == torch.int8:
        return torch._int_mm(a, b)
    if a.dtype != torch.bfloat16:
        a, b = a.float(), b.float()
    # With one row, PyTorch's matrix-vector product is the quicker.
    return torch.mv(b.mT, a[0])[None] if len(a) == 1 else a @ b


def multiply_groups(a: torch.Tensor, b: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    """Consecutive runs of a's rows, `counts` long, each times its own b."""
    groups = [group for group, count in enumerate(counts) if count]
    if not groups:
        return a.new_empty(0, b.shape[2], dtype=torch.int32 if a.dtype == torch.int8 else torch.float32)
    runs = a.split([counts[group] for group in groups])
    return torch.cat([multiply(run, b[group]) for run, group in zip(runs, groups, strict=True)])


def unpair(accumulator: torch.Tensor, pairing: str) -> tuple[torch.Tensor, ...]:
    if pairing == "halves":
        return accumulator.tensor_split(2, -1)
    return (accumulator[:, ::2], accumulator[:, 1::2]) if pairing == "interleaved" else (accumulator,)
