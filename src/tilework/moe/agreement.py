"""One collective in which ranks learn how many tokens they will get, and whether they may go on.

Ranks that entered an exchange with different shapes would hang or read garbage, so they compare them first.
"""

from collections.abc import Sequence
from enum import IntEnum

import torch
import torch.distributed as dist

from tilework.runtime.buffer import dtype_name
from tilework.runtime.checks import FLOATS

Terms = tuple[int, int, torch.dtype, int, int]  # hidden size, k, dtype, a digest of the placement, a Mode


class Mode(IntEnum):
    """What a rank brings to a backward pass."""

    NO_GRAD = 0
    IDLE = 1  # it wants no gradient, but can give the others theirs
    TRAINING = 2
    EIGHT_BIT = 3
    EIGHT_BIT_TRAINING = 4


def agree(
    terms: Terms | None, sent: Sequence[int], group: "dist.ProcessGroup | None"
) -> tuple[list[int], list[Mode]]:
    """Tell each rank how many tokens it is `sent`. Return how many each sends here, and each one's Mode.

    A rank that cannot go on passes None. That, or unequal terms, raises on all the others.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if terms is None:
        own = [0] * (6 + ranks)
    else:
        hidden, k, dtype, placement, mode = terms
        own = [1, hidden, k, FLOATS.index(dtype), placement, mode, *sent]
    # The length follows only the group's size, so this collective matches whatever else does not.
    message = torch.tensor(own, device="cpu" if "cpu:" in dist.get_backend_config(group) else "cuda")
    gathered = message.new_empty(ranks, len(own))
    dist.all_gather(list(gathered), message, group)
    messages = gathered.tolist()
    if terms is not None:
        _compare(messages)
    return [each[6 + rank] for each in messages], [Mode(each[5]) for each in messages]


def _compare(messages: list[list[int]]) -> None:
    ready, hidden, k, dtypes, placements = (list(column) for column in [*zip(*messages, strict=True)][:5])
    if not all(ready):
        raise ValueError(f"Rank {ready.index(0)} refused its arguments; its own error says why.")
    names = [dtype_name(FLOATS[place]) for place in dtypes]
    for subject, values in (("the hidden size", hidden), ("k", k), ("the dtype", names)):
        if len(set(values)) > 1:
            raise ValueError(f"The ranks disagree on {subject}, which is {values} by rank; make them equal.")
    for rank, placement in enumerate(placements):
        if placement != placements[0]:
            raise ValueError(f"Ranks 0 and {rank} disagree on expert_ranks; pass the same on every rank.")
