"""Start a run of bytes on its way to L2, from sm_90."""

import triton
import triton.language as tl

_BULK = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
)


@triton.jit
def prefetch_runs(addresses: tl.tensor, lengths: tl.tensor) -> None:
    """Both are in bytes, and multiples of 16. A thread that holds a copy of an address repeats its run."""
    tl.inline_asm_elementwise(_BULK, "=r,l,r", [addresses, lengths], tl.int32, False, 1)
