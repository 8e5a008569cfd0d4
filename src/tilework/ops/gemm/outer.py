"""wgrad, the product whose groups divide K: `a[rows].T @ b[rows]` for each group's rows.

The rows are read where they lie, or gathered by route. One block sums each element in order, so it is
deterministic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tilework.ops.gemm.defaults import choose_gemm_policy, tile_height
from tilework.ops.gemm.plan import product_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product, Ranges, Term
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.limits import check_count
from tilework.runtime.operator import Operator
from tilework.runtime.problem import Problem, result
from tilework.runtime.sizes import power_of_two

_STEP = 64  # rows. A group's last step is partly empty, so longer ones would waste more


def grouped_outer(
    a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, like: torch.Tensor, policy: GemmPolicy | None = None
) -> torch.Tensor:
    """[groups, a's columns, b's columns], in the dtype and memory order of `like`. `ends` ascend."""
    if is_transposed(like):
        return _OUTER(b, a, ends, like.dtype, policy=policy)[0].mT
    return _OUTER(a, b, ends, like.dtype, policy=policy)[0]


def is_transposed(stack: torch.Tensor | Buffer) -> bool:
    strides = stack.strides if isinstance(stack, Buffer) else stack.stride()
    return len(strides) == 3 and strides[1] == 1 and strides[2] != 1


def outer_product(
    name: str, a: Term, b: Term, out: Buffer, ends: Buffer, routes: Buffer | None = None
) -> Product:
    """`a` and `b` hold a row for each place of K, or gather one through `routes`. `out`'s groups adjoin."""
    rows, k = out.shape[0] * out.shape[1], (routes or a.buffer.permute(1, 2)).shape[0]
    left, right = (each.buffer.view((1, k, each.buffer.shape[2]), each.buffer.strides) for each in (a, b))
    stacked = Term.of(out.view((rows, out.shape[2]), out.strides[1:]))
    ranges = Ranges(ends, routes if a.gather or b.gather else None, a.gather, b.gather)
    return Product(name, rows, Term(left.mT), right, stacked, ranges=ranges)


def choose_outer_policy(product: Product, gpu: Gpu) -> GemmPolicy:
    # K follows the token count. Rounding it keeps size classes wide.
    b = product.b.view((1, power_of_two(product.k), product.columns), product.b.strides)
    product = replace(product, b=b)
    policy = choose_gemm_policy(product, gpu, tile_height(product, gpu, product.rows_in_a, 1))
    return replace(policy, tile_k=min(policy.tile_k, _STEP), overlap=False)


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
        return outer_product("outer", Term.of(self.a), Term.of(self.b), self.outputs[0], self.ends)


def _choose(problem: OuterProblem, gpu: Gpu) -> GemmPolicy:
    return choose_outer_policy(problem.product, gpu)


def _launches(problem: OuterProblem, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    return product_launches(problem.product, policy, gpu)


def _on_cpu(
    out: Sequence[torch.Tensor], a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, out_dtype: torch.dtype
) -> None:
    first = 0
    for group, end in enumerate(ends.tolist()):
        out[0][group] = a[first:end].mT.float() @ b[first:end].float()
        first = end


_OUTER = Operator("grouped_outer", OuterProblem, GemmPolicy, _choose, _launches, _on_cpu)
