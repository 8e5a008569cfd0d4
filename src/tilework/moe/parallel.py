"""The layer with its experts spread over the ranks of a process group."""

import hashlib
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy
import torch
import torch.distributed as dist

from tilework.moe.agreement import agree
from tilework.moe.experts import Experts
from tilework.moe.layer import fused_moe
from tilework.ops.routing.problem import MOST_EXPERTS
from tilework.ops.sorting.twin import renumbered
from tilework.runtime.checks import INDICES, check_dtype, check_range, check_shape, check_type
from tilework.runtime.explain import rehearse
from tilework.runtime.rows import as_rows


class ExpertParallel(torch.nn.Module):
    """`fused_moe` over a process group. Expert e lives on the group's rank `expert_ranks[e]`.

    `local_experts` holds this rank's experts in ascending order; a rank without any may pass None. Every
    rank must make every call, each with its own tokens, however few. If one rank's call is bad, or the
    ranks disagree on shapes or placement, all of them raise. The constructor raises only on its own rank.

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

    def forward(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`x` [..., hidden] are this rank's tokens, and `ids` [..., k] count all ranks' experts."""
        if not dist.is_initialized():
            raise ValueError("There is no process group; call torch.distributed.init_process_group first.")
        try:
            self._check(x, weights, ids)
        except (TypeError, ValueError):
            agree(None, (), self.group)  # the other ranks are waiting to hear from this one
            raise
        held = [] if self.local_experts is None else [*self.local_experts.state_dict(keep_vars=True).values()]
        return _WithoutGradient.apply(self._exchange, x, weights, ids, *held)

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

    def _exchange(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        rows, weights, ids = as_rows("x", x), as_rows("weights", weights), as_rows("ids", ids)
        if x.device not in self._owners:
            self._owners[x.device] = torch.tensor(self.expert_ranks, device=x.device)
        owners, k = self._owners[x.device], ids.shape[1]

        # A token goes to a rank once, however many of its experts are there. The extra row takes skipped ids.
        ranks = dist.get_world_size(self.group)
        visits = torch.zeros(ranks + 1, len(rows), dtype=torch.bool, device=x.device)
        visits = visits.scatter_(0, renumbered(ids, owners).mT + 1, True)[1:]
        sent = visits.sum(1).tolist()
        tokens = visits.nonzero_static(size=sum(sent))[:, 1]
        received = agree((rows.shape[1], k, x.dtype, self._placement), sent, self.group)

        routes = torch.cat([weights.float().view(torch.int32), ids.clamp(-1, len(owners)).int()], 1)
        guests, routes = (self._send(each[tokens], sent, received) for each in (rows, routes))
        results = fused_moe(
            guests,
            self._experts_for(rows),
            routes[:, :k].view(torch.float32),
            routes[:, k:],
            expert_mask=owners == dist.get_rank(self.group),
        )
        returned = self._send(results, received, sent)

        # Rank by rank: no token is in one rank's share twice, so the order of every sum is fixed.
        total = torch.zeros(rows.shape, dtype=torch.float32, device=x.device)
        for share, places in zip(returned.split(sent), tokens.split(sent), strict=True):
            total.index_add_(0, places, share.float())
        return total.to(x.dtype).view(x.shape)

    def _send(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, received, sent, self.group)
        return arrived

    def _experts_for(self, rows: torch.Tensor) -> Experts:
        if self.local_experts is not None:
            return self.local_experts
        hidden = rows.shape[1]
        return Experts(rows.new_empty(0, 2, hidden), rows.new_empty(0, hidden, 1))


class _WithoutGradient(torch.autograd.Function):
    """Collectives cut autograd's graph in silence. This makes backward raise instead."""

    @staticmethod
    def forward(ctx: Any, exchange: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return exchange(*tensors[:3])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> NoReturn:
        raise NotImplementedError("ExpertParallel has no backward pass; detach its inputs and weights.")
