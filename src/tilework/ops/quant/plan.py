"""From a Quantization and its Policy to a launch."""

from collections.abc import Iterator
from typing import Any

from tilework.ops.quant.epilogue import Target
from tilework.ops.quant.kernel import quantize_kernel
from tilework.ops.quant.partitioner import RouteIds, own_rows, routed_rows
from tilework.ops.quant.pipeline import PIPELINES, Source, Tiling
from tilework.ops.quant.policy import QuantPolicy
from tilework.ops.quant.problem import MoeSmoothQuantProblem, Quantization, SmoothQuantProblem
from tilework.runtime.buffer import VECTOR_BYTES, Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.sizes import ceil_div
from tilework.tile.window import Matrix, Stack, matrix

_REASONS = {
    "warp_per_row": "a short row stays in one warp's registers",
    "block_per_row": "a row stays in the registers of a block's warps",
    "two_pass": "a row too long for registers is read twice",
}


def launches_of(
    problem: SmoothQuantProblem | MoeSmoothQuantProblem, policy: QuantPolicy, gpu: Gpu
) -> Iterator[Launch]:
    if isinstance(problem, SmoothQuantProblem):
        return quant_launches(problem.quantization, policy, gpu)
    lookup = RouteIds(matrix(problem.ids), problem.smooth.shape[0], problem.ids.shape[1])
    return quant_launches(problem.quantization, policy, gpu, routed_rows, lookup)


def quant_launches(
    work: Quantization,
    policy: QuantPolicy,
    gpu: Gpu,
    find_rows: Any = own_rows,
    lookup: Any = None,
    *,
    beside: bool = False,
) -> Iterator[Launch]:
    """With `beside`, the launch runs concurrently (by PDL) with the previous launch of the same Plan."""
    policy.check_against(work, gpu)
    tiling, warps = _block(work, policy, gpu)
    source = Source(
        x=matrix(work.x),
        smooth=_smooth(work.smooth, per_expert=lookup is not None),
        spans=Varying(work.spans),
        columns=work.x.shape[1],
        groups=work.scales.shape[2],
        span=work.span,
        smooths=work.smooth is not None,
    )
    codes = Stack(work.codes, *work.codes.strides)
    scales = Stack(work.scales, *map(Varying, work.scales.strides))
    target = Target(codes, scales, work.truncates)
    overlap = gpu.overlaps_launches
    arguments = {"source": source, "target": target, "lookup": lookup, "tiling": tiling}
    arguments |= {
        "FIND_ROWS": find_rows,
        "PIPELINE": PIPELINES[policy.pipeline],
        "SKIP_WAIT": overlap and beside,
    }
    notes = {
        "pipeline": f"{policy.pipeline}: {_REASONS[policy.pipeline]}",
        "tile": f"{tiling.spans} rows x {tiling.columns} columns",
    }
    blocks = ceil_div(work.spans, tiling.spans)
    yield Launch(work.name, quantize_kernel, blocks, arguments, warps, overlap=overlap, notes=notes)


def _smooth(smooth: Buffer | None, per_expert: bool) -> Matrix:
    if smooth is None:
        return Matrix(None, None, None)
    return Matrix(smooth, smooth.strides[0] if per_expert else None, smooth.strides[1])


def _block(work: Quantization, policy: QuantPolicy, gpu: Gpu) -> tuple[Tiling, int]:
    """A block's tile and its number of warps."""
    width = policy.width_for(work)
    vectorized = work.x.has_aligned_rows() and work.x.shape[1] % VECTOR_BYTES == 0
    if policy.pipeline == "warp_per_row" and width > gpu.lanes * (VECTOR_BYTES if vectorized else 1):
        # Triton would split a row wider than one warp-wide load across warps. Launch one-warp blocks instead,
        # so that the row's reduction needs no barrier.
        return Tiling(ceil_div(policy.rows, policy.warps), width), 1
    return Tiling(policy.rows, width), policy.warps
