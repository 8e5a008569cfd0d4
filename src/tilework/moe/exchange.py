"""Tokens travel to the ranks that hold their experts and back, in the forward pass and in the backward."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tilework.moe.agreement import Mode
from tilework.moe.api import run_and_keep
from tilework.moe.backward.rules import TRAINED, expert_gradients
from tilework.moe.weights import ExpertWeights
from tilework.ops.sorting.twin import local_numbers, renumbered
from tilework.runtime.gradients import refuse_second_derivatives


class Exchange(NamedTuple):
    group: "dist.ProcessGroup | None"
    rows: int  # of this rank's own
    tokens: torch.Tensor  # those that it sends, by rank
    sent: list[int]
    received: list[int]
    expert_mask: torch.Tensor  # the experts that are here
    modes: list[Mode]

    def there(self, own: torch.Tensor) -> torch.Tensor:
        """From a row for each of this rank's tokens, to one for each of its guests."""
        return self._send(own[self.tokens], self.sent, self.received)

    def back(self, guests: torch.Tensor) -> torch.Tensor:
        """The other way, adding up what the ranks return for a token."""
        returned = self._send(guests, self.received, self.sent)
        total = returned.new_zeros(self.rows, guests.shape[1], dtype=torch.float32)
        # Rank by rank: no token is in one rank's share twice, so the order of every sum is fixed.
        for share, places in zip(returned.split(self.sent), self.tokens.split(self.sent), strict=True):
            total.index_add_(0, places, share.float())
        return total.to(guests.dtype)

    def _send(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, self.group)
        return arrived


class ExchangedLayer(torch.autograd.Function):
    """One node, so that autograd cannot leave out on one rank a collective that another enters."""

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
        guests = exchange.there(x)
        shares, ids = exchange.there(torch.cat([weights.float().view(torch.int32), known], 1)).tensor_split(
            2, 1
        )
        shares = shares.view(torch.float32)
        results, *kept = run_and_keep(guests, experts, shares, ids, exchange.expert_mask)
        ctx.exchange, ctx.experts = exchange, experts._replace(gate_up=None, down=None)  # those are saved
        if kept:
            ctx.save_for_backward(guests, shares, ids, *kept, *trained)
        return exchange.back(results)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivatives("ExpertParallel")
        exchange = ctx.exchange
        for rank, mode in enumerate(exchange.modes):
            if mode not in (Mode.IDLE, Mode.TRAINING):
                cause = "ran without gradients" if mode == Mode.NO_GRAD else "has 8-bit experts"
                raise NotImplementedError(f"ExpertParallel has no backward pass, since rank {rank} {cause}.")
        guests, shares, ids, kept, *trained = ctx.saved_tensors
        experts = ctx.experts._replace(**dict(zip(TRAINED, trained, strict=True)))
        wanted = {name for name, need in zip(TRAINED, ctx.needs_input_grad[6:], strict=True) if need}
        places = renumbered(ids, local_numbers(exchange.expert_mask))
        with torch._C._DisableAutocast():
            # Whether a guest's own rank needs its gradients is not known here.
            wanted |= {"x", "weights"}
            found = expert_gradients(exchange.there(upstream), guests, experts, shares, places, kept, wanted)
        returned = exchange.back(found["x"]), exchange.back(found["weights"])
        return None, None, None, None, *returned, *map(found.get, TRAINED)
