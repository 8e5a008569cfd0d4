"""The product in PyTorch."""

from collections.abc import Sequence

import torch

from tilework.pointwise import Program


def multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The accumulator of a @ b. For speed, that of bf16 factors is rounded to bf16."""
    if a.dtype == torch.int8:
        depth = b.shape[0]
        return torch._int_mm(_row_major(a), b if depth > 1 and b.stride() == (1, depth) else _row_major(b))
    if a.dtype != torch.bfloat16:
        a, b = a.float(), b.float()
    return torch.mm(a, b)


def _row_major(matrix: torch.Tensor) -> torch.Tensor:
    """`contiguous` leaves the stride of a single row as it is, and `_int_mm` then returns garbage."""
    if matrix.stride() == (matrix.shape[1], 1):
        return matrix
    return matrix.new_empty(matrix.shape).copy_(matrix)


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


def gemm_on_cpu(
    out: Sequence[torch.Tensor],
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor | None,
    epilogue: str,
    operands: Sequence[torch.Tensor],
    gated: bool,
    a_scale: torch.Tensor | None,
    b_scale: torch.Tensor | None,
    out_dtype: torch.dtype,
    accumulate: bool,
) -> None:
    if a.dtype == torch.bfloat16 and (epilogue or accumulate or out_dtype != torch.bfloat16):
        a, b = a.float(), b.float()  # rounding the accumulator would show
    if offsets is None:
        counts, accumulator = None, multiply(a, b)
    else:
        ends = offsets.clamp(0, len(a)).cummax(0).values
        counts = ends.diff(prepend=ends.new_zeros(1))
        accumulator = multiply_groups(a[: int(ends[-1])], b, counts.tolist())
    used = len(accumulator)

    def by_row(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        if counts is not None and tensor.ndim == 3:
            return tensor[:, 0].expand(len(counts), -1).repeat_interleave(counts, 0)
        return tensor[:used] if tensor.ndim == 2 else tensor

    for scale in (a_scale, b_scale):
        if scale is not None:
            accumulator = accumulator.float() * by_row(scale)
    if epilogue:
        parts = unpair(accumulator.float(), "halves" if gated else "none")
        accumulator = Program.parse(epilogue)(*parts, *map(by_row, operands))
    if accumulate:
        accumulator = accumulator + by_row(out[0])
    else:
        out[0][used:] = 0
    out[0][:used] = accumulator
