"""Elementwise fp32 functions, short enough for a GEMM's epilogue, for Triton and Gluon kernels alike.

They are built on the hardware's approximate exp2 and reciprocal, each good to about two ulps. NaN and
infinities come out as they do from PyTorch on a GPU.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

_UNDER_OTHER_NAMES: dict[str, Callable[..., torch.Tensor]] = {
    "fast_dividef": torch.div,
    "nearbyint": torch.round,
    "fma": lambda x, y, z: (x.double() * y + z).float(),
}


class _InterpretedLibrary:
    """Stands in for the vendor's library in Triton's interpreter, whose tiles are NumPy arrays."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = _UNDER_OTHER_NAMES.get(name) or getattr(torch, name)

        def call(*tiles: tl.tensor) -> tl.tensor:
            tiles = tl.broadcast(*tiles) if len(tiles) == 2 else tiles
            result = function(*(torch.from_numpy(tile.handle.data.copy()) for tile in tiles))
            like = tiles[0]
            return tl.tensor(type(like.handle)(result.numpy(), like.handle.dtype), like.type)

        return call


if triton.knobs.runtime.interpret:
    libdevice = _InterpretedLibrary()

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN if either is. Takes integers too."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """NaN if either is. Takes integers too."""
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round_even(x: tl.tensor) -> tl.tensor:
    return libdevice.nearbyint(x)


@triton.jit
def divide_many(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The correctly rounded quotient, in three instructions for each of the x that share a divisor."""
    divisor, reciprocal = divisor.broadcast_to(x.shape), tl.div_rn(1.0, divisor).broadcast_to(x.shape)
    estimate = x * reciprocal
    return libdevice.fma(libdevice.fma(-estimate, divisor, x), reciprocal, estimate)


@triton.jit
def _over_one_plus_exp2(numerator: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    # The fast division gives 0 for a divisor above 2^126, which is what these callers want there.
    numerator, divisor = tl.broadcast(tl.cast(numerator, tl.float32), 1.0 + tl.exp2(exponent))
    return libdevice.fast_dividef(numerator, divisor)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return _over_one_plus_exp2(1.0, x * -LOG2_E)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return _over_one_plus_exp2(x, x * -LOG2_E)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    far = 1.0 - _over_one_plus_exp2(2.0, x * (2.0 * LOG2_E))
    # That cancels near zero, where soft-capping works. This minimax fit has relative error 4e-8.
    square = x * x
    series = ((0.0164374318 * square - 0.052671738) * square + 0.133207247) * square - 0.333329469
    return tl.where(tl.abs(x) < 0.55, x * (series * square + 1.0), far)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """x times the normal distribution function, in a dozen instructions.

    The logarithm of the distribution's tail is nearly a parabola, so a short polynomial fits it. This
    minimax fit costs the result at most 2e-7. By 16 the tail has underflowed; further out the fit turns back.
    """
    t = tl.minimum(tl.abs(x), 16.0)
    log_tail = ((2.38614793e-05 * t - 0.000689340115) * t + 0.00782349985) * t - 0.0530276597
    tail = tl.exp2(((log_tail * t - 0.459041536) * t - 1.15112185) * t - 1.0)
    return x * tl.where(x > 0.0, 1.0 - tail, tail)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) (x + 0.044715 x^3)."""
    scale: tl.constexpr = -2.0 * LOG2_E * 0.7978845608028654
    return _over_one_plus_exp2(x, x * (x * x * (0.044715 * scale) + scale))
