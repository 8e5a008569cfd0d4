"""The small collective in which ranks learn whether they may go on, and how many tokens they will get.

An all-reduce of one fixed size runs before every exchange of tokens and at the end of every pass. A rank that
fails, wherever it does, runs one more with an error status. That pairs with whichever the other ranks run
next, so they raise too, instead of hanging.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tilework.runtime import private
from tilework.runtime.buffer import dtype_name
from tilework.runtime.checks import FLOATS

Terms = tuple[int, int, torch.dtype, int, int]  # hidden size, k, dtype, a digest of the placement, a Mode

_HEAD = 6  # numbers before a message's token counts: a Status and the Terms
# How many errors each process group has shared. Activation checkpointing runs a forward pass inside a
# backward pass, and this count stops the outer one from sharing the inner one's error again.
_HEARD: "WeakKeyDictionary[dist.ProcessGroup, int]" = WeakKeyDictionary()


class Status(IntEnum):
    STARTING = 0
    FORWARD = 1
    BACKWARD = 2
    REFUSED = 3
    OUT_OF_MEMORY = 4
    FAILED = 5


# The others raise the same kind of error, so that the same `except` catches it on every rank.
_ERRORS = {
    Status.REFUSED: (ValueError, "refused its arguments"),
    Status.OUT_OF_MEMORY: (torch.OutOfMemoryError, "ran out of memory in ExpertParallel"),
    Status.FAILED: (RuntimeError, "failed in ExpertParallel"),
}


class Mode(IntEnum):
    """Whether a rank can take part in a backward pass, and whether it needs one."""

    NO_GRAD = 0
    IDLE = 1  # it wants no gradient, but can give the others theirs
    TRAINING = 2
    NO_DERIVATIVE = 3  # its experts are quantised, and their activation has none
    STUCK = 4  # likewise, though it wants a gradient


class Agreement:
    """The status all-reduces of one call. It allocates first, so that it can still report an OOM."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        self.group: Any = group or dist.group.WORLD
        self._rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        self._messages = torch.empty(ranks, _HEAD + ranks, dtype=torch.int64, device=device)
        self._status = Status.FORWARD

    @contextmanager
    def all_or_none(self, status: Status) -> Iterator[None]:
        """Wrap a forward or backward pass, so that if it raises on one rank, it raises on all."""
        self._status, heard = status, _HEARD.get(self.group, 0)
        try:
            yield
        except private.StopRecomputation:  # no failure: a checkpoint ends its recomputation early
            self.confirm()
            raise
        except BaseException as error:
            if _HEARD.get(self.group, 0) == heard:
                self._share(_status_of(error))
            raise
        self.confirm()

    def start(self, terms: Terms, sent: Sequence[int]) -> tuple[list[int], list[Mode]]:
        """Tell each rank how many tokens it is `sent`. Return how many each sends here, and each one's Mode.

        Ranks with unequal terms would hang in the exchange or read garbage, so they raise.
        """
        hidden, k, dtype, placement, mode = terms
        messages = self._share(Status.STARTING, hidden, k, FLOATS.index(dtype), placement, mode, *sent)
        _check_statuses(messages)
        _compare(messages)
        return [each[_HEAD + self._rank] for each in messages], [Mode(each[5]) for each in messages]

    def confirm(self) -> None:
        """Raise unless every rank has come this far."""
        _check_statuses(self._share(self._status))

    def _share(self, *own: int) -> list[list[int]]:
        self._messages.zero_()[self._rank, : len(own)].copy_(torch.tensor(own, device="cpu"))
        dist.all_reduce(self._messages, group=self.group)  # unlike a gather, it needs no more memory
        messages = self._messages.tolist()
        if any(each[0] in _ERRORS or each[0] != own[0] for each in messages):
            _HEARD[self.group] = _HEARD.get(self.group, 0) + 1
        return messages


def _status_of(error: BaseException) -> Status:
    if isinstance(error, torch.OutOfMemoryError):
        return Status.OUT_OF_MEMORY
    return Status.REFUSED if isinstance(error, TypeError | ValueError) else Status.FAILED


def _check_statuses(messages: list[list[int]]) -> None:
    statuses = [Status(each[0]) for each in messages]
    for rank, status in enumerate(statuses):
        if status in _ERRORS:
            kind, cause = _ERRORS[status]
            raise kind(f"Rank {rank} {cause}; its own error says why.")
    if Status.BACKWARD in statuses and len(set(statuses)) > 1:
        raise RuntimeError(
            f"Rank {statuses.index(Status.BACKWARD)} is in ExpertParallel's backward pass while another is "
            "in a forward pass; run the same passes on every rank."
        )


def _compare(messages: list[list[int]]) -> None:
    hidden, k, dtypes, placements = (list(column) for column in [*zip(*messages, strict=True)][1:5])
    names = [dtype_name(FLOATS[place]) for place in dtypes]
    for subject, values in (("the hidden size", hidden), ("k", k), ("the dtype", names)):
        if len(set(values)) > 1:
            raise ValueError(f"The ranks disagree on {subject}, which is {values} by rank; make them equal.")
    for rank, placement in enumerate(placements):
        if placement != placements[0]:
            raise ValueError(f"Ranks 0 and {rank} disagree on expert_ranks; pass the same on every rank.")
