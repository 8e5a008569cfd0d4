"""Ordering between kernels."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call this before touching memory in a Launch with `overlap`. It also lets the next kernel start."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
