"""Device functions compile for each target, with no GPU present."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from pointwise import cases
from pointwise.kernels import COLUMNS, gluon_outer_kernel, outer_kernel
from tilework.pointwise import Program, device_function, trace

HOPPER, MI300 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
FLOATS = (torch.float32, torch.float32)


def compile_outer(fn, target, dtypes=FLOATS, use_gluon=False):
    program = Program.parse(trace(fn, dtypes))
    x, y = ({torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}[dtype] for dtype in dtypes)
    constants = {"FN": device_function(program), "RESULTS": len(program.outputs), "COLUMNS": COLUMNS}
    signature = {"x": x, "y": y, "out": y} | dict.fromkeys(constants, "constexpr")
    source, kernel = (GluonASTSource, gluon_outer_kernel) if use_gluon else (ASTSource, outer_kernel)
    return triton.compile(source(kernel, signature, constants), target=target)


@pytest.mark.parametrize(
    ("target", "use_gluon"),
    [(HOPPER, False), (MI300, False), (HOPPER, True)],
    ids=["sm_90", "gfx942", "gluon"],
)
@pytest.mark.parametrize("family", ["EXACT", "ELEMENTARY", "ACTIVATIONS", "INTEGER"])
def test_every_lowering_compiles(family, target, use_gluon):
    dtypes = (torch.int32, torch.int64) if family == "INTEGER" else FLOATS
    assert compile_outer(cases.together(getattr(cases, family)), target, dtypes, use_gluon).kernel


@pytest.mark.parametrize(
    ("activation", "limit"),
    [(F.silu, 4), (torch.sigmoid, 4), (F.gelu, 13), (torch.nn.GELU("tanh"), 6), (torch.tanh, 14)],
    ids=["silu", "sigmoid", "gelu", "gelu_tanh", "tanh"],
)
def test_activations_stay_short(activation, limit):
    ptx = compile_outer(lambda x, y: (activation(x), y), HOPPER).asm["ptx"]
    assert len(re.findall(r"^\s+(?!mov|ld|st)[\w.]+\.f32\s", ptx, re.MULTILINE)) <= limit
    assert "ex2.approx" in ptx
    assert not re.search(r"\b(bra|call|div\.full|div\.rn)\b", ptx)


def test_the_cache_key_identifies_the_code():
    def scaled(factor):
        return device_function(Program.parse(trace(lambda x: x * factor, (torch.float32,))))

    assert scaled(2.0) is scaled(2)
    assert scaled(2.0).cache_key != scaled(3.0).cache_key


def test_the_callers_names_stay_out_of_the_source():
    def my_function(my_argument):
        return my_argument.exp()

    assert "my_" not in device_function(Program.parse(trace(my_function, (torch.float32,), "my_name"))).src
