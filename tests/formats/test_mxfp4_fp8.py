"""MXFP4 weights with activations in fp8."""

import pytest
import torch

import oracles
import tilework as tw
from formats.test_products import every_path
from formats.weights import meaning, random_weight
from moe.layers import assert_close_in_eight_bits, random_experts, random_tokens
from support import assert_rows_close, dirty_memory
from test_targets import TARGETS
from tilework.formats import SCHEMES
from tilework.formats.weight import rounded
from tilework.runtime.compiler import compile_launch
from tilework.runtime.gpu import named_gpu

E4M3 = torch.float8_e4m3fn


def in_fp8(rows, smooth=None):
    return oracles.dequantized(*oracles.smoothquant(rows, smooth, E4M3))


@every_path
def test_codes_are_multiplied_exactly(device, dtype, path):
    """Each row is codes times a scale already, since the interpreter rounds to fp8 wrongly."""
    codes = (torch.randn(70, 224, device=device) * 60).clamp(-448, 448).to(E4M3).float()
    codes[:, 5] = 448
    a = (codes * 2.0 ** torch.randint(-4, 4, (70, 1), device=device)).to(dtype)
    weight = random_weight("mxfp4", 48, 224, device=device, inputs=E4M3)
    with dirty_memory():
        out = tw.gemm(a, weight.mT, out_dtype=torch.float32, policy=path.policy(dtype))
    # By default Hopper multiplies these in fp8, whose sums are judged as in test_scales.py.
    sums_fp8 = a.is_cuda and path.pipeline is None and dtype != torch.float32
    assert_rows_close(out, a.double() @ meaning(weight).T, torch.float16 if sums_fp8 else None)


@pytest.mark.no_interpreter
def test_activations_are_rounded_by_token(device, dtype):
    weight = random_weight("mxfp4", 3, 24, 300, device=device, inputs=E4M3)
    a = torch.randn(9, 300, device=device).to(dtype)
    out = tw.grouped_gemm(a, weight.mT, torch.tensor([3, 6, 9], device=device), out_dtype=torch.float32)
    assert_rows_close(out, (in_fp8(a).view(3, 3, 300) @ meaning(weight).mT).flatten(0, 1))


@pytest.mark.no_interpreter
@pytest.mark.parametrize("smoothing", [None, "shared", "by expert"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_scheme(device, smoothing, tokens):
    floats = random_experts(3, 96, 40, torch.float32, device)
    x, logits = random_tokens(200, floats)
    x[:, ::32] *= 20
    weights, ids = oracles.route(logits, 2)
    stats = smoothing and tw.Calibration(floats).observe(x, ids)
    experts = floats.quantize("mxfp4-fp8", stats, per_expert=smoothing == "by expert")
    assert (experts.down.format, experts.down.inputs) == ("mxfp4", E4M3)
    assert (experts.gate_up_smooth is None) == (experts.down_smooth is None) == (smoothing is None)

    def project(rows, name, expert):
        smooth = getattr(experts, f"{name}_smooth")
        smooth = smooth if smooth is None else smooth.expand(3, -1)[expert]
        return in_fp8(rows, smooth) @ meaning(getattr(experts, name)[expert]).T

    def output(expert):
        return project(oracles.swiglu(*project(x, "gate_up", expert).chunk(2, 1)), "down", expert)

    expected = sum(output(each) * (weights * (ids == each)).sum(1, keepdim=True) for each in range(3))
    assert_close_in_eight_bits(tw.moe_layer(x[:tokens], logits[:tokens], experts, 2), expected[:tokens], E4M3)
    exact = oracles.moe(x, floats, weights, ids)
    assert (expected - exact).norm() < 0.3 * exact.norm()


@pytest.mark.parametrize("gpu", TARGETS)
def test_it_compiles_where_there_is_fp8(gpu):
    a = torch.empty(32, 256, dtype=torch.bfloat16, device="meta")
    weight = tw.Weight.of(rounded("", a, SCHEMES["mxfp4-fp8"].on(named_gpu(gpu)), None, False))
    if TARGETS[gpu] is None:
        with pytest.raises(TypeError, match=f"float8_e4m3fn, which {gpu} lacks"):
            tw.explain(tw.gemm, a, weight.mT, gpu=gpu)
        return
    plan = tw.explain(tw.gemm, a, weight.mT, gpu=gpu)
    assert [each.name for each in plan.launches] == ["quantise for product", "product"]
    assert compile_launch(plan.launches[1], plan.gpu).asm["hsaco" if gpu.startswith("mi") else "cubin"]
