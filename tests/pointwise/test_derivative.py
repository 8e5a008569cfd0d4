"""Traced derivatives against autograd, at the kinks too."""

import pytest
import torch
import torch.nn.functional as F

from tilework.pointwise import Program, trace

POINTS = torch.tensor([-7, -2.5, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2.5, 6, 7])
FUNCTIONS = {
    **{
        name: getattr(F, name)
        for name in (
            *("silu", "gelu", "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "mish", "softplus"),
            *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "logsigmoid", "softsign"),
        )
    },
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "abs", "erf", "exp", "sin", "floor")},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 7),
    "maximum": lambda x: torch.maximum(x, -x),
    "in_place": lambda x: F.relu((x * 2).add_(1), inplace=True) * x,
    "straight_through": lambda x: x + (x.round() - x).detach(),
    "literal": lambda x: x * torch.tensor(0.3),
    "step": lambda x: (x > 0).float(),
    "narrow": lambda x: x.half() ** 3,
    "halves": lambda x: F.glu(torch.cat([x, 2 * x], -1)),
    "pairs": lambda x: torch.stack([x, x.square()], -1).flatten(-2)[..., 1::2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_derivative_is_autograds(name):
    function, upstream, x = FUNCTIONS[name], torch.randn(len(POINTS)), POINTS.clone().requires_grad_()
    (expected,) = torch.autograd.grad(function(x) + 0 * x, x, upstream)
    derivative = Program.parse(trace(function, (torch.float32,), derivative=True))
    torch.testing.assert_close(derivative(POINTS, upstream), expected)


def test_a_custom_backward_is_refused_not_ignored():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    def function(x):
        return Doubled.apply(x)

    def traced(x):
        return x * len(trace(function, (torch.float32,)) + trace(function, (torch.float32,), derivative=True))

    with pytest.raises(ValueError, match="Cannot trace"):
        traced(POINTS)
    torch.compiler.reset()
    with pytest.raises(Exception, match="Cannot trace"):
        torch.compile(traced, backend="eager", fullgraph=True)(POINTS)


def test_a_step_that_overwrites_what_autograd_saved_and_anomaly_mode():
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        text = trace(lambda x: x.tanh().add_(1), (torch.float32,), derivative=True)
    torch.testing.assert_close(Program.parse(text)(POINTS, torch.ones(1)), POINTS.cosh() ** -2)


def test_a_function_that_asks_for_the_grad_mode_is_refused():
    with pytest.raises(ValueError, match="something else when gradients are on"):
        trace(lambda x: x * 2 if torch.is_grad_enabled() else x * 3, (torch.float32,), derivative=True)
