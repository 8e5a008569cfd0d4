"""Every lowering against eager PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton

from pointwise import cases
from pointwise.kernels import gluon_outer_kernel, run_outer, scalar_kernel
from tilework.pointwise import Program, device_function, trace
from tilework.pointwise.primitives import PRIMITIVES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about overflow and NaN

FLOATS = (torch.float32, torch.float32)
INTEGERS = (torch.int32, torch.int64)
MAGNITUDES = [0.0, 1e-12, 1e-3, 0.1, 0.5, 0.9, 1.0, 1.5, 2.5, 3.0, 7.3, 21.0, 100.0, 1e4, 1e18]
HARD = torch.tensor([*MAGNITUDES, *(-m for m in MAGNITUDES[1:]), math.inf, -math.inf, math.nan])


def check(family, x, y, device, run=run_outer, **tolerances):
    program = Program.parse(trace(cases.together(family), (x.dtype, y.dtype)))
    results = run(program, x.to(device), y.to(device))
    pairs = [tensor.contiguous() for tensor in torch.broadcast_tensors(x[:, None], y[None, :])]
    mismatches = []
    for (name, fn), result in zip(family.items(), results, strict=True):
        try:
            torch.testing.assert_close(result, fn(*pairs), equal_nan=True, **tolerances)
        except AssertionError as error:
            mismatches.append(f"{name}: {error}")
    assert not mismatches, "\n\n".join(mismatches)


def samples():
    return torch.cat([HARD, torch.tensor([-0.0, 80.0, -80.0, 1e30]), 3 * torch.randn(28)])


def test_exact_operations(device):
    # Beyond a quotient of 2^127, PyTorch's vectorised fmod gives NaN.
    check(cases.EXACT, samples(), HARD.where(HARD.abs() != 1e-12, 1e-6), device, rtol=0, atol=0)


def test_elementary_functions(device):
    check(cases.ELEMENTARY, samples(), HARD.where(HARD.abs() != 1e-12, 1e-6), device)


def test_activations(device):
    check(cases.ACTIVATIONS, samples(), HARD, device)


def test_integer_operations(device):
    x = torch.tensor([0, 1, -1, 2, -7, 255, 2**31 - 1, -(2**31) + 1], dtype=torch.int32)
    y = torch.cat([torch.arange(-15, 15), torch.tensor([2**40, -(2**40)])])
    check(cases.INTEGER, x, y, device)


@pytest.mark.no_interpreter
def test_bfloat16_rounds_after_every_operation(device):
    family = {
        "product": lambda x, y: x.bfloat16() * y.bfloat16() * 0.3,
        "narrowed": lambda x, y: x.bfloat16(),
    }
    check(family, samples(), HARD, device, rtol=0, atol=0)


@pytest.mark.gpu
def test_activations_in_a_gluon_kernel():
    def run(program, x, y):
        return run_outer(program, x, y, gluon_outer_kernel)

    check(cases.ACTIVATIONS, samples(), HARD, "cuda", run)


def test_the_cases_reach_every_primitive():
    families = [(cases.EXACT, FLOATS), (cases.ELEMENTARY, FLOATS), (cases.ACTIVATIONS, FLOATS)]
    texts = [
        trace(cases.together(family), dtypes) for family, dtypes in [*families, (cases.INTEGER, INTEGERS)]
    ]
    assert {step.op for text in texts for step in Program.parse(text).steps} >= PRIMITIVES.keys()


def test_short_activations_are_accurate_everywhere(device):
    def activations(x, y):
        z = x + y
        return F.gelu(z), F.gelu(z, approximate="tanh"), F.silu(z), z.sigmoid(), z.tanh()

    x, y = torch.arange(-20, 20, 1 / 4), torch.arange(32) / 128
    program = Program.parse(trace(activations, FLOATS))
    *results, tanh = run_outer(program, x.to(device), y.to(device))
    *expected, expected_tanh = activations(x[:, None].double(), y[None, :].double())
    for result, exact in zip(results, expected, strict=True):
        torch.testing.assert_close(result.double(), exact, rtol=5e-7, atol=1e-6)
    torch.testing.assert_close(tanh.double(), expected_tanh, rtol=1e-6, atol=0)


def test_arguments_can_be_scalars(device):
    def fn(tile, scalar, literal):
        return tile.pow(literal) + F.gelu(scalar) * scalar.atan2(tile).sigmoid() + literal.tanh()

    program = Program.parse(trace(fn, (torch.float32,) * 3))
    x, three = torch.randn(128, device=device), torch.tensor(3.0, device=device)
    if x.is_cuda or triton.knobs.runtime.interpret:
        out = torch.empty_like(x)
        scalar_kernel[(1,)](x, out, device_function(program))
    else:
        out = program(x, x[0], three)
    torch.testing.assert_close(out, fn(x, x[0], three))
