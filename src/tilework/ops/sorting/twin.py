"""The sort in PyTorch."""

import torch


def sort_on_cpu(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The numbers of the routes whose ids are in range, ordered by expert, and how many each expert has."""
    keys = ids.flatten()
    keys = keys.where((keys >= 0) & (keys < experts), experts)
    counts = keys.bincount(minlength=experts + 1)[:experts]
    return keys.argsort(stable=True)[: int(counts.sum())], counts
