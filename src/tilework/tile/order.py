"""Ordering between kernels."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """In a Launch that may `overlap`, call this before touching memory. It lets the next kernel start."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_beside_previous_kernel() -> None:
    """For a kernel that needs nothing from the one before it, only from those that that one awaited."""
    gdc_launch_dependents()


@triton.jit
def end_after_previous_kernel() -> None:
    """The next kernel awaits only this one, so this one must not end first."""
    if tl.program_id(0) == 0:
        gdc_wait()
