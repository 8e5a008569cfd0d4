"""Tokens travel to the ranks that hold their experts and back, in the forward pass and in the backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilework.moe.agreement import Agreement, Mode, Status
from tilework.moe.api import run_experts
from tilework.moe.backward.rules import expert_gradients
from tilework.moe.weights import ExpertWeights
from tilework.ops.sorting.twin import local_numbers, renumbered
from tilework.runtime import private
from tilework.runtime.gradients import refuse_second_derivatives


class Exchange(NamedTuple):
    agreement: Agreement
    rows: int  # how many tokens this rank has
    tokens: torch.Tensor  # indices of the tokens that it sends, ordered by destination rank
    sent: list[int]
    received: list[int]
    expert_mask: torch.Tensor  # the experts that are here
    modes: list[Mode]

    def there(self, *own: torch.Tensor) -> list[torch.Tensor]:
        """Dispatch: send this rank's tokens' rows, and return the rows that arrive, its guests."""
        return self._send([each[self.tokens] for each in own], self.sent, self.received)

    def back(self, *guests: torch.Tensor) -> list[torch.Tensor]:
        """Combine: send the guests' rows home, and add up what the ranks return for each token."""
        return [self._sum(returned) for returned in self._send(guests, self.received, self.sent)]

    def _sum(self, returned: torch.Tensor) -> torch.Tensor:
        total = returned.new_zeros(self.rows, returned.shape[1], dtype=torch.float32)
        # Rank by rank: no token is in one rank's share twice, so the order of every sum is fixed.
        for share, places in zip(returned.split(self.sent), self.tokens.split(self.sent), strict=True):
            total.index_add_(0, places, share.float())
        return total.to(returned.dtype)

    def _send(
        self, tensors: Sequence[torch.Tensor], sent: list[int], received: list[int]
    ) -> list[torch.Tensor]:
        pairs = [(rows.new_empty(sum(received), rows.shape[1]), rows.contiguous()) for rows in tensors]
        self.agreement.confirm()  # nothing that can fail may come between this and the collectives
        for arrived, rows in pairs:
            dist.all_to_all_single(arrived, rows, received, sent, self.agreement.group)
        return [arrived for arrived, _ in pairs]


class ExchangedLayer(torch.autograd.Function):
    """A single autograd node, so that no rank can skip a collective that another rank enters."""

    @staticmethod
    def forward(
        ctx: Any,
        exchange: Exchange,
        experts: ExpertWeights,
        anchor: torch.Tensor,
        ids: torch.Tensor,
        x: torch.Tensor,
        weights: torch.Tensor,
        *trained: torch.Tensor | None,
    ) -> torch.Tensor:
        known = ids.clamp(-1, len(exchange.expert_mask)).int()
        guests, routes = exchange.there(x, torch.cat([weights.float().view(torch.int32), known], 1))
        shares, ids = routes.tensor_split(2, 1)
        shares = shares.view(torch.float32)
        results, *kept = run_experts(guests, experts, shares, ids, exchange.expert_mask)
        ctx.exchange, ctx.names = exchange, list(experts.trained)
        leaves, ctx.structure = private.tree_flatten(experts)
        ctx.settings = [None if torch.is_tensor(each) else each for each in leaves]
        if kept:
            ctx.save_for_backward(
                guests, shares, ids, *kept, *(each if torch.is_tensor(each) else None for each in leaves)
            )
        return exchange.back(results)[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        exchange = ctx.exchange
        for rank, mode in enumerate(exchange.modes):  # every rank knows these, and some never come here
            if mode not in (Mode.IDLE, Mode.TRAINING):
                cause = "ran without gradients" if mode == Mode.NO_GRAD else "has an activation without one"
                raise NotImplementedError(f"ExpertParallel has no backward pass, since rank {rank} {cause}.")
        with exchange.agreement.all_or_none(Status.BACKWARD), private.without_autocast():
            refuse_second_derivatives("ExpertParallel")
            guests, shares, ids, kept, *tensors = ctx.saved_tensors
            leaves = [
                each if tensor is None else tensor for each, tensor in zip(ctx.settings, tensors, strict=True)
            ]
            experts = private.tree_unflatten(leaves, ctx.structure)
            wanted = {name for name, need in zip(ctx.names, ctx.needs_input_grad[6:], strict=True) if need}
            wanted |= {"x", "weights"}  # whether a guest's own rank needs these is not known here
            places = renumbered(ids, local_numbers(exchange.expert_mask))
            (arrived,) = exchange.there(upstream)
            found = expert_gradients(arrived, guests, experts, shares, places, kept, wanted)
            returned = exchange.back(found["x"], found["weights"])
        return None, None, None, None, *returned, *map(found.get, ctx.names)
