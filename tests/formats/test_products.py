"""Weights in `gemm` and `grouped_gemm`."""

import pytest
import torch
import torch.nn.functional as F

import oracles
import tilework as tw
from formats.weights import DTYPES, FORMATS, meaning, random_weight
from ops.gemm.paths import Path
from support import LAYOUTS, assert_rows_close, dirty_memory

every_format = pytest.mark.parametrize("format", FORMATS)
_PATHS = [Path("pointer", "direct"), Path("pointer", "cshuffle"), Path("swapped", "direct")]
_PATHS += [Path("swapped", "cshuffle", split_k=3)]
every_path = pytest.mark.parametrize(
    "path",
    [pytest.param(Path(), id="default")]
    + [
        pytest.param(each, id="-".join(map(str, vars(each).values())), marks=pytest.mark.no_twin)
        for each in _PATHS
    ]
    + [pytest.param(Path("tma", "cshuffle"), id="tma", marks=pytest.mark.no_twin)],
)


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize("rows", [16, 256])
def test_every_code_with_scales_beyond_float16(device, dtype, format, group_size, rows):
    """Times the identity, each result is one product, and so exact."""
    codes = torch.arange(-128, 128, device=device).to(torch.int8).view(DTYPES[format])
    codes = torch.stack([codes.view(torch.int8).roll(row) for row in range(24)]).view(DTYPES[format])
    if format == "fp8":
        codes = codes.view(torch.int8).where(~codes.float().isnan(), 0).view(codes.dtype)
    scale = 2.0 ** torch.randint(-40, 40, (24, 8 if group_size else 1), device=device)
    weight = tw.Weight(format, codes, scale)
    pieces = torch.eye(256, dtype=dtype, device=device).split(rows)
    out = torch.cat([tw.gemm(piece, weight.mT, out_dtype=torch.float32) for piece in pieces])
    assert torch.equal(out.double(), meaning(weight).T)


def test_a_nan_code_spoils_only_its_own_output(device):
    weight = random_weight("fp8", 20, 64, device=device)
    weight.codes.view(torch.uint8)[[3, 7], 5] = torch.tensor([0x7F, 0xFF], dtype=torch.uint8, device=device)
    out = tw.gemm(torch.randn(2, 64, device=device).half(), weight.mT)
    assert out.isnan().all(0).nonzero().flatten().tolist() == [3, 7] and out.isnan().sum() == 4


@every_format
@every_path
@pytest.mark.parametrize(("inputs", "group_size"), [(224, None), (224, 128), (224, 96), (160, 32)])
def test_groups_with_an_epilogue(device, format, path, inputs, group_size):
    if format in DTYPES:  # TMA can start on their groups of 48 and 16 too
        group_size = {96: 48, 32: 16}.get(group_size, group_size)
    weight = random_weight(format, 144, inputs, group_size=group_size, device=device)
    a, bias = torch.randn(70, inputs, device=device).half(), torch.randn(72, device=device)
    with dirty_memory():
        out = tw.gemm(
            a,
            weight.mT,
            gated=True,
            epilogue=lambda gate, up, bias: F.silu(gate) * up + bias,
            operands=[bias],
            policy=path.policy(a.dtype),
        )
    assert_rows_close(out, oracles.swiglu(*(a.double() @ meaning(weight).T).chunk(2, 1)) + bias)


@every_format
@pytest.mark.parametrize(
    ("rows", "inputs", "group_size"),
    [
        (1, 46, 1),
        (5, 46, 7),
        (20, 200, 33),
        (9, 96, 16),
        (70, 260, 65),
        (40, 300, 100),
        (3, 600, 288),
        (130, 78, 500),
        (4, 0, None),
        (0, 32, 16),
    ],
)
def test_any_group_size(device, dtype, format, rows, inputs, group_size):
    weight = random_weight(format, 19, inputs, group_size=group_size, device=device, scale_dtype=dtype)
    a = torch.randn(rows, inputs, device=device).to(dtype)
    with dirty_memory():
        assert_rows_close(tw.gemm(a, weight.mT), a.double() @ meaning(weight).T)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4", "bf12"])
def test_any_strides_and_accumulating(device, layout, format):
    dense = random_weight(format, 40, 96, group_size=32, device=device)
    weight = tw.Weight(
        format, LAYOUTS[layout](dense.codes), LAYOUTS[layout](dense.scale), group_size=dense.group_size
    )
    a, out = torch.randn(2, 9, 96, device=device).half(), torch.randn(2, 9, 40, device=device)
    expected = out + a.double() @ meaning(dense).T
    assert_rows_close(tw.gemm(a, weight.mT, out=out, accumulate=True), expected)


@every_format
@every_path
@pytest.mark.parametrize("group_size", [None, 96])
def test_grouped(device, format, path, group_size):
    weight = random_weight(format, 4, 40, 160, group_size=group_size, device=device)
    a, ends = torch.randn(100, 160, device=device).half(), [70, 70, 71, 95]
    with dirty_memory():
        out = tw.grouped_gemm(a, weight.mT, torch.tensor(ends, device=device), policy=path.policy(a.dtype))
    runs = a.double().tensor_split(ends)
    expected = [run @ matrix.T for run, matrix in zip(runs, meaning(weight), strict=False)]
    assert_rows_close(out, torch.cat([*expected, a.new_zeros(5, 40)]))


def test_lists_may_mix_formats(device):
    weights = [
        random_weight("int8", 24, 64, device=device),
        random_weight("fp8", 8, 40, group_size=16, device=device),
    ]
    inputs = [torch.randn(7, each.shape[1], device=device).half() for each in weights]
    for out, a, weight in zip(tw.grouped_gemm(inputs, [w.mT for w in weights]), inputs, weights, strict=True):
        assert_rows_close(out, a.double() @ meaning(weight).T)


@pytest.mark.parametrize("group_size", [None, 128])
def test_quantised_inputs(device, code_dtype, group_size):
    format = "int8" if code_dtype == torch.int8 else "fp8"
    weight = random_weight(format, 24, 300, group_size=group_size, device=device, inputs=code_dtype)
    a = torch.randn(9, 300, device=device).half()
    rounded = oracles.dequantized(*oracles.smoothquant(a, None, code_dtype, group_size=group_size))
    assert_rows_close(tw.gemm(a, weight.mT), rounded @ meaning(weight).T)


@pytest.mark.no_interpreter
def test_compiled_and_under_autocast(device):
    weight, a = random_weight("int8", 24, 64, group_size=32, device=device), torch.randn(9, 64, device=device)
    compiled = torch.compile(
        lambda a: tw.gemm(a, weight.mT, epilogue=F.relu), fullgraph=True, backend="aot_eager"
    )
    assert_rows_close(compiled(a), (a.double() @ meaning(weight).T).relu())
    with torch.autocast(device.type, torch.bfloat16):
        out = tw.gemm(a, weight.mT)
    assert out.dtype == torch.bfloat16
    assert_rows_close(out, a.double() @ meaning(weight).T)


def test_refusals():
    weight, a = random_weight("int8", 24, 64), torch.randn(9, 64)
    hopper = {"policy": Path("hopper").policy(torch.float16), "gpu": "h100"}
    for call, message in [
        (lambda: tw.gemm(a, weight), r"b\.mT"),
        (lambda: tw.gemm(a[:, :60], weight.mT), r"b has shape \[64, 24\]"),
        (lambda: tw.gemm(a.to(torch.int8), weight.mT), "a is int8"),
        (lambda: tw.gemm(a, weight.mT, b_scale=2.0), "b_scale"),
        (lambda: tw.grouped_gemm(a, weight.mT, torch.tensor([9])), "b has shape"),
        (lambda: tw.explain(tw.gemm, a.half(), weight.mT, **hopper), "hopper pipeline, but"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with pytest.raises(NotImplementedError, match="backward"):
        tw.gemm(a.requires_grad_(), weight.mT).sum().backward()
