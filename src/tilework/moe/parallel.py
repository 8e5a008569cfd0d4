"""The layer with its experts spread over the ranks of a process group."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import numpy
import torch
import torch.distributed as dist

from tilework.moe.agreement import Agreement, Mode, Status
from tilework.moe.api import fused_moe
from tilework.moe.exchange import Exchange, ExchangedLayer
from tilework.moe.experts import Experts
from tilework.moe.weights import ExpertWeights
from tilework.ops.sorting.twin import renumbered
from tilework.runtime import private
from tilework.runtime.checks import INDICES, check_dtype, check_range, check_shape, check_type
from tilework.runtime.explain import rehearse
from tilework.runtime.gradients import autocast_dtype, wants_gradients
from tilework.runtime.limits import MOST_EXPERTS
from tilework.runtime.rows import as_rows


class ExpertParallel(torch.nn.Module):
    """`fused_moe` over a process group. Expert e lives on the group's rank `expert_ranks[e]`.

    `local_experts` holds this rank's experts in ascending order; a rank without any may pass None. Every
    rank must make every call, each with its own tokens, however few. If a call or its backward pass raises
    on one rank, or the ranks disagree on shapes or placement, all of them raise, and the next call works. The
    constructor raises only on its own rank. If any rank runs a backward pass through the result, all must.

    A call reads token counts on the host, so it synchronises and cannot be captured in a CUDA graph.
    """

    def __init__(
        self,
        local_experts: Experts | None,
        expert_ranks: Sequence[int] | torch.Tensor,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        check_type("local_experts", local_experts, Experts, optional=True)
        if not isinstance(expert_ranks, Sequence | numpy.ndarray | torch.Tensor):
            raise TypeError(f"expert_ranks is of type {type(expert_ranks).__name__}; pass a list of ranks.")
        ranks = torch.as_tensor(expert_ranks, device="cpu")
        check_shape("expert_ranks", ranks, ("experts",))
        check_range("The number of experts in expert_ranks", len(ranks), 1, MOST_EXPERTS)
        check_dtype("expert_ranks", ranks.dtype, INDICES)
        self.local_experts, self.group = local_experts, group
        self.expert_ranks = tuple(ranks.tolist())
        digest = hashlib.blake2b(repr(self.expert_ranks).encode(), digest_size=7).digest()
        self._placement = int.from_bytes(digest)
        self._owners: dict[torch.device, torch.Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be pickled. The default one can be named, by None."""
        if self.group not in (None, dist.group.WORLD):
            raise TypeError(
                "ExpertParallel has a group of its own, which cannot be pickled; save its state_dict."
            )
        return super().__getstate__() | {"group": None}

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = copy = object.__new__(type(self))
        memo[id(self.group)] = self.group  # which the copy shares
        vars(copy).update(deepcopy(vars(self), memo))
        return copy

    def forward(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`x` [..., hidden] are this rank's tokens, and `ids` [..., k] count all ranks' experts."""
        if not dist.is_initialized():
            raise ValueError("There is no process group; call torch.distributed.init_process_group first.")
        return self._forward_together(x, weights, ids)

    @private.disable_dynamo  # it reads counts on the host, and a compiler would move work past an agreement
    def _forward_together(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        agreement = Agreement(self.group)
        with agreement.all_or_none(Status.FORWARD):
            return self._forward(agreement, x, weights, ids)

    def _forward(
        self, agreement: Agreement, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        self._check(x, weights, ids)
        experts, mode = self._traced(x, weights)
        rows, weights, ids = as_rows("x", x), as_rows("weights", weights), as_rows("ids", ids)
        if lower := autocast_dtype(x):
            rows, experts = rows.to(lower), experts.cast(lower)
        exchange = self._agreed_exchange(agreement, rows, ids, mode)
        # Every rank must answer the others' backward passes, even one that has nothing to learn itself.
        trains = bool({Mode.TRAINING, Mode.STUCK} & set(exchange.modes))
        anchor = torch.empty(0, requires_grad=trains)
        experts = experts if trains else experts._replace(derivative="")
        trained = experts.trained.values()
        return ExchangedLayer.apply(exchange, experts, anchor, ids, rows, weights, *trained).view(x.shape)

    def _traced(self, x: torch.Tensor, weights: torch.Tensor) -> tuple[ExpertWeights, Mode]:
        module = self._experts_for(as_rows("x", x))
        experts = module.traced()
        trains = wants_gradients(x, weights, *experts.trained.values())
        if not torch.is_grad_enabled():
            return experts, Mode.NO_GRAD
        if not (experts := module.with_derivative(experts)).derivative:
            return experts, Mode.STUCK if trains else Mode.NO_DERIVATIVE
        return experts, Mode.TRAINING if trains else Mode.IDLE

    def _check(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> None:
        rank, ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        for owner in (min(self.expert_ranks), max(self.expert_ranks)):
            check_range("A rank in expert_ranks", owner, 0, ranks - 1)
        experts = self._experts_for(as_rows("x", x))
        if len(experts.down) != self.expert_ranks.count(rank):
            raise ValueError(
                f"local_experts holds {len(experts.down)} experts, and expert_ranks places "
                f"{self.expert_ranks.count(rank)} on rank {rank}; make them equal."
            )
        if f"{x.device.type}:" not in dist.get_backend_config(self.group):
            raise ValueError(f"x is on {x.device}, which the group cannot send from; use nccl or gloo.")
        rehearse(fused_moe, x, experts, weights, ids)

    def _agreed_exchange(
        self, agreement: Agreement, rows: torch.Tensor, ids: torch.Tensor, mode: Mode
    ) -> Exchange:
        if rows.device not in self._owners:
            self._owners[rows.device] = torch.tensor(self.expert_ranks, device=rows.device)
        owners = self._owners[rows.device]

        # A token goes to a rank once, however many of its experts are there. The extra row takes skipped ids.
        ranks = dist.get_world_size(self.group)
        visits = torch.zeros(ranks + 1, len(rows), dtype=torch.bool, device=rows.device)
        visits = visits.scatter_(0, renumbered(ids, owners).mT + 1, True)[1:]
        sent = visits.sum(1).tolist()
        tokens = visits.nonzero_static(size=sum(sent))[:, 1]
        terms = (rows.shape[1], ids.shape[1], rows.dtype, self._placement, mode)
        received, modes = agreement.start(terms, sent)
        expert_mask = owners == dist.get_rank(self.group)
        return Exchange(agreement, len(rows), tokens, sent, received, expert_mask, modes)

    def _experts_for(self, rows: torch.Tensor) -> Experts:
        if self.local_experts is not None:
            return self.local_experts
        hidden = rows.shape[1]
        return Experts(rows.new_empty(0, 2, hidden), rows.new_empty(0, hidden, 1))
