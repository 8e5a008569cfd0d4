"""The single operators' gradients, against autograd in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import oracles
import tilework as tw
from ops.gemm.paths import Path, factors
from support import assert_gradients_match, assert_rows_close, dirty_memory
from tilework.ops.gemm.outer import grouped_outer


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_routing(device, score, renormalize):
    logits, bias = torch.randn(2, 5, 12, device=device), torch.randn(12, device=device)
    rule = {
        "score": score,
        "renormalize": renormalize,
        "bias": bias,
        "groups": 3,
        "keep_groups": 2,
        "scale": 2.5,
    }
    ids = oracles.route(logits.flatten(0, 1), 3, **rule)[1].view(2, 5, 3).long()

    def exact(logits):
        weights = (logits.sigmoid() if score == "sigmoid" else logits.softmax(-1)).gather(-1, ids)
        return 2.5 * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)

    assert_gradients_match(lambda logits: tw.route(logits, 3, **rule)[0], exact, [logits], torch.float32)


def test_masked_logits_get_zero(device):
    logits = torch.tensor([[1, -torch.inf, 2, 0]], device=device, requires_grad=True)
    tw.topk_softmax(logits, 2)[0][0, 0].backward()
    assert logits.grad[0, 1] == 0 and logits.grad.isfinite().all() and logits.grad[0, 2] > 0


def fused(acc, bias, residual, keep):
    return torch.where(keep, F.gelu(acc + bias), 0) + residual


def test_gemm_and_its_operands(device, dtype):
    a, b = factors(30, 24, 40, dtype, device)
    a, keep = a.view(2, 15, 40) / 6, torch.rand(15, 24, device=device) > 0.2
    assert_gradients_match(tw.gemm, torch.matmul, [a, b], dtype)
    assert_gradients_match(
        lambda a, b, *operands: tw.gemm(a, b, epilogue=fused, operands=(*operands, keep)),
        lambda a, b, *operands: fused(a @ b, *operands, keep),
        [a, b, torch.randn(24, device=device), torch.randn(2, 15, 24, device=device).to(dtype)],
        dtype,
    )


def gate(left, right, scale, shift):
    return F.silu(left) * right * scale + shift


@pytest.mark.parametrize("ends", [[70, 70, 75, 140], [90, 20, -4, 400]])
def test_grouped_and_gated(device, ends):
    a, b = factors(150, 32, 24, torch.float32, device, groups=(4,))
    limits = [0, *itertools.accumulate((min(max(end, 0), 150) for end in ends), max)]

    def exact(a, b, scale, shift):
        runs = [
            gate(*(a[first:end] @ b[group]).chunk(2, 1), scale[group], shift[first:end])
            for group, (first, end) in enumerate(itertools.pairwise(limits))
        ]
        return F.pad(torch.cat(runs), (0, 0, 0, 150 - limits[-1]))

    offsets = torch.tensor(ends, device=device)
    assert_gradients_match(
        lambda a, b, *operands: tw.grouped_gemm(a, b, offsets, epilogue=gate, operands=operands, gated=True),
        exact,
        [a / 5, b, torch.randn(4, 1, 16, device=device), torch.randn(150, 16, device=device)],
        torch.float32,
    )


@pytest.mark.no_twin
@pytest.mark.parametrize(
    "path",
    [
        Path("pointer"),
        Path("pointer", "cshuffle"),
        *(
            pytest.param(Path("hopper", each), marks=pytest.mark.no_interpreter)
            for each in ("direct", "cshuffle")
        ),
    ],
)
def test_a_weights_gradient_on_every_pipeline(device, path, request):
    if path.pipeline == "hopper":
        request.getfixturevalue("hopper")
    a, b = torch.randn(640, 200, device=device).half(), torch.randn(640, 264, device=device).half()
    ends = [0, 128, 128, 131, 601, 601]
    a[601:] = b[601:] = torch.nan
    with dirty_memory():
        out = grouped_outer(
            a, b, torch.tensor(ends, dtype=torch.int32, device=device), a, path.policy(a.dtype)
        )
    expected = [
        a[first:end].double().mT @ b[first:end].double() for first, end in itertools.pairwise([0, *ends])
    ]
    assert_rows_close(out, torch.stack(expected))


@pytest.mark.no_interpreter
def test_gemm_under_autocast(device):
    def ours(a, b):
        with torch.autocast(device.type, torch.bfloat16):
            out = tw.gemm(a, b)
        assert out.dtype == torch.bfloat16
        return out

    assert_gradients_match(ours, torch.matmul, factors(20, 16, 32, torch.float32, device), torch.bfloat16)


DIFFERENTIABLE = ["sum", "mean", "sumsq", "norm", "rms", "var", "std", "logsumexp", "max", "min", "absmax"]


@pytest.mark.parametrize(("dims", "keepdim"), [((2, 0), False), ((1,), True)])
def test_reductions(device, dims, keepdim):
    x = torch.randn(4, 6, 5, device=device).round(decimals=1)  # with ties

    def ours(x):
        return torch.stack(
            [
                each.flatten()
                for each in tw.multi_reduce(x, DIFFERENTIABLE, dims, keepdim=keepdim, correction=2)
            ]
        )

    def exact(x):
        return torch.stack([oracles.reduce(x, name, dims, 2).flatten() for name in DIFFERENTIABLE])

    assert_gradients_match(ours, exact, [x], torch.float32)


def test_a_row_of_zeros_has_a_slope_of_zero():
    x = torch.zeros(2, 3, requires_grad=True)
    sum(tw.multi_reduce(x, ["norm", "rms", "std"], 1)).sum().backward()
    assert not x.grad.any()


def test_what_has_no_gradient_is_named():
    x = torch.rand(3, 32, requires_grad=True)
    results = tw.multi_reduce(x, ["argmax", "sum", "prod", tw.Reduction(torch.add, 0)], 1)
    assert torch.autograd.grad(results[1].sum(), x, retain_graph=True)[0].eq(1).all()  # the others are unused
    for result, subject in zip(results[2:], ("prod", "a Reduction of your own"), strict=True):
        with pytest.raises(NotImplementedError, match=f"no backward pass for {subject}"):
            result.sum().backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="no backward pass for quantised or scaled factors"):
        tw.gemm(x, x.mT, a_scale=2.0).sum().backward()
    with pytest.raises(ValueError, match="captures a tensor"):
        tw.gemm(x, x.mT, epilogue=lambda acc: acc * x[0, 0])
