"""wgrad, the product whose groups divide K: `a[rows].T @ b[rows]` for each group's rows.

Each group is padded with zero rows to whole steps of K. A tile then differs from a dense one only in its
range of steps, so the pipelines need no change. One block sums each element in order, so it is deterministic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from tilework.ops.gemm.defaults import choose_gemm_policy, tile_height
from tilework.ops.gemm.plan import product_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product, Term
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.limits import check_count
from tilework.runtime.operator import Operator
from tilework.runtime.problem import Problem, result

STEP = 64  # rows: the longest step of K of any pipeline in 16 bits


def grouped_outer(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, like: torch.Tensor, policy: GemmPolicy | None = None
) -> torch.Tensor:
    """[groups, a's columns, b's columns], in the dtype and memory order of `like`. `ends` are whole steps."""
    if like.ndim == 3 and like.stride(1) == 1 and like.stride(2) != 1:
        return _OUTER(b, a, ends, like.dtype, policy=policy)[0].mT
    return _OUTER(a, b, ends, like.dtype, policy=policy)[0]


def take_rows(matrix: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Gather `rows`. The index one past the end gives a row of zeros, for padding."""
    return F.pad(matrix, (0, 0, 0, 1)).index_select(0, rows)


def padded_groups(offsets: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For `grouped_gemm`'s offsets: the rows to take so that each group is whole steps, and their ends."""
    ends = offsets.clamp(0, rows).cummax(0).values
    starts = F.pad(ends[:-1], (1, 0))
    lengths = (ends - starts + STEP - 1) // STEP * STEP
    padded_ends = lengths.cumsum(0, dtype=torch.int32)
    places = torch.arange((rows // STEP + len(offsets)) * STEP, dtype=torch.int32, device=offsets.device)
    group = torch.searchsorted(padded_ends, places, right=True).clamp(max=len(offsets) - 1)
    sources = places + (starts - padded_ends + lengths)[group]
    return torch.where(sources < ends[group], sources, rows), padded_ends


@dataclass(frozen=True)
class OuterProblem(Problem):
    a: Buffer  # [K, rows]
    b: Buffer  # [K, columns]
    ends: Buffer  # int32 [groups], contiguous
    out_dtype: torch.dtype

    def __post_init__(self) -> None:
        check_count("rows in all groups", self.ends.numel * self.a.shape[1])

    def results(self) -> tuple[Buffer, ...]:
        return (result(0, (self.ends.shape[0], self.a.shape[1], self.b.shape[1]), self.out_dtype),)

    @property
    def product(self) -> Product:
        out = self.outputs[0]
        rows = out.shape[0] * out.shape[1]
        stacked = Term.of(out.view((rows, out.shape[2]), out.strides[1:]))
        return Product("outer", rows, Term.of(self.a.mT), self.b.unsqueeze(0), stacked, k_ends=self.ends)


def _choose(problem: OuterProblem, gpu: Gpu) -> GemmPolicy:
    product = problem.product
    policy = choose_gemm_policy(product, gpu, tile_height(product, gpu, product.rows_in_a, 1))
    return replace(policy, tile_k=min(policy.tile_k, STEP))


def _launches(problem: OuterProblem, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    if policy.tile_k > STEP or policy.split_k > 1 or policy.pipeline == "tma":
        raise ValueError(
            f"policy must have tile_k of at most {STEP}, no split_k, and another pipeline than tma."
        )
    return product_launches(problem.product, policy, gpu)


def _on_cpu(
    out: Sequence[torch.Tensor], a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, out_dtype: torch.dtype
) -> None:
    first = 0
    for group, end in enumerate(ends.tolist()):
        out[0][group] = a[first:end].mT.float() @ b[first:end].float()
        first = end


_OUTER = Operator("grouped_outer", OuterProblem, GemmPolicy, _choose, _launches, _on_cpu)
