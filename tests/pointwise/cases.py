"""Functions of two tensors that reach every lowering, in families that each compile as one kernel."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def unary(*functions):
    return {getattr(fn, "__name__", str(fn)): lambda x, y, fn=fn: fn(x) for fn in functions}


def named(names):
    return [getattr(torch, name) for name in names.split()]


def binary(names):
    return {fn.__name__: fn for fn in named(names)}


def in_place(x, y):
    total = x * 2
    total += y
    total.clamp_(-3, 5).mul_(y)
    return F.relu(total, inplace=True)


COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"

# Rounded once or not at all, so they have to match PyTorch exactly.
EXACT = {
    **unary(*named("abs neg floor ceil trunc round frac sign sgn signbit square relu logical_not")),
    **unary(*named("isnan isinf isfinite isposinf isneginf nan_to_num zeros_like ones_like")),
    **binary(f"add sub mul maximum minimum fmax fmin copysign fmod remainder {COMPARISONS}"),
    "rsub": lambda x, y: 1 - x,
    "max": lambda x, y: x.max(y),
    "clamp": lambda x, y: x.clamp(-1, 2.5),
    "clamp to a tensor": lambda x, y: x.clamp(max=y),
    "clamp_min": lambda x, y: x.clamp_min(0.25).clamp_max(3),
    "where": lambda x, y: torch.where((x > y) & ~(y < 0) | (x == 1), x, -math.inf),
    "where of numbers": lambda x, y: torch.where(x > 0, 1, math.nan),
    "masked_fill": lambda x, y: x.masked_fill(y < 0, 7),
    "heaviside": lambda x, y: torch.heaviside(x, y),
    "negative zero": lambda x, y: torch.ones_like(x).copysign(torch.full_like(x, -0.0)),
    "sign of a negated zero": lambda x, y: (-x.nan_to_num()).signbit(),
    "literal tensor": lambda x, y: torch.maximum(x, torch.tensor(0.5)),
    "new_full": lambda x, y: x.new_full((), 3) * y,
    "trunc division": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "to bool": lambda x, y: x.bool(),
    "to int32": lambda x, y: x.nan_to_num().clamp(-1e6, 1e6).int(),
    "to int8": lambda x, y: x.nan_to_num().round().clamp(-128, 127).to(torch.int8),
    "bool arithmetic": lambda x, y: ((x > 0) + (y > 0)) * x,
    "bool order": lambda x, y: (x > 0) > (y > 0),
    "half": lambda x, y: (x.half() * y.half()).float(),
    "half comparison": lambda x, y: x.half() > 0.1,
    "in place": in_place,
}

ELEMENTARY = {
    **unary(*named("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal erf erfc erfinv lgamma")),
    **unary(*named("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh deg2rad rad2deg logit")),
    **unary(torch.special.entr, torch.special.ndtr),
    **binary("div pow atan2 hypot xlogy logaddexp logaddexp2 floor_divide"),
    **{f"x ** {n}": lambda x, y, n=n: x**n for n in (-2, -1, -0.5, 0, 0.5, 1, 1.5, 3, 4, 7)},
    "2 ** x": lambda x, y: 2**x,
    "xlog1py": torch.special.xlog1py,
    "sinc": lambda x, y: torch.sinc(x.clamp(-50, 50)),
    "floor division": lambda x, y: torch.div(x, 0.1, rounding_mode="floor"),
    "round to decimals": lambda x, y: x.round(decimals=1) + y.round(decimals=-1),
    "alpha": lambda x, y: torch.add(x, y.clamp(-9, 9), alpha=2).sub(1, alpha=3),
    "addcmul": lambda x, y: torch.addcmul(x.abs(), y, y, value=0.5),
    "addcdiv": lambda x, y: torch.addcdiv(x.abs(), y.abs(), x.abs(), value=0.5),
    "lerp": lambda x, y: torch.lerp(x.clamp(-9, 9), y.clamp(-9, 9), 0.75),
}

ACTIVATIONS = {
    **unary(torch.sigmoid, F.silu, F.relu6, F.elu, F.selu, F.celu, F.leaky_relu, F.mish, F.logsigmoid),
    **unary(F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.tanhshrink),
    **unary(F.softplus, F.softsign, F.rrelu),
    **unary(nn.GELU("tanh"), nn.ELU(0.5), nn.Softplus(2, 5), nn.Threshold(0.5, -2), nn.Dropout().eval()),
    **unary(nn.Sequential(nn.LeakyReLU(0.2), nn.SiLU(inplace=True))),
    # PyTorch's CPU kernel gives NaN at infinity, unlike its GPU kernel.
    "gelu": lambda x, y: F.gelu(x.clamp(max=1e30)),
    "glu": lambda x, y: F.glu(torch.cat([x, y], -1)),
    "prelu": lambda x, y: F.prelu(x, torch.tensor([0.25])),
    "softcap": lambda x, y: 30 * torch.tanh(x / 30),
}

INTEGER = {
    **unary(*named("abs neg sign signbit bitwise_not floor round relu isnan")),
    **binary(f"add sub mul maximum minimum bitwise_and bitwise_or bitwise_xor {COMPARISONS}"),
    "floor division": lambda x, y: x // (y | 1),
    "trunc division": lambda x, y: torch.div(x, y | 1, rounding_mode="trunc"),
    "remainder": lambda x, y: x % (y | 1),
    "fmod": lambda x, y: x.fmod(y | 1),
    "shifts": lambda x, y: (x << 3) >> (y & 7),
    "named shifts": lambda x, y: x.bitwise_left_shift(2).bitwise_right_shift(1),
    "cube": lambda x, y: x**3,
    "wide constant": lambda x, y: y + 2**40,
    "promotion": lambda x, y: (x / 4 > 0.3) ^ (y < 1.5),
    "unsigned": lambda x, y: (x.to(torch.uint8) + 200) // 3,
}


def together(family):
    """One function that returns every member's result."""
    return lambda x, y: tuple(fn(x, y) for fn in family.values())
