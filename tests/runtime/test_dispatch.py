"""Plain calls skip PyTorch's dispatcher. Whatever watches operators must still see them."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import tilework as tw


def square(a):
    return tw.gemm(a, a.T)


def test_the_profiler_sees_the_operator():
    with torch.profiler.profile() as profile:
        square(torch.ones(2, 3))
    assert "tilework::gemm" in [event.name for event in profile.events()]


def test_modes_and_tracers_see_the_operator():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watch():
        square(torch.ones(2, 3))
    assert torch.ops.tilework.gemm.default in seen
    assert "tilework.gemm" in make_fx(square)(torch.ones(2, 3)).code


def test_a_lazily_negated_view(device):
    a = torch.ones(2, 3, device=device)
    assert (tw.gemm(torch._neg_view(a), a.T) == -3).all()


def test_filling_a_tensor_that_backward_saved_is_noticed(device):
    weight, out = torch.ones(2, 2, device=device, requires_grad=True), torch.ones(2, 2, device=device)
    loss = (weight * out).sum()
    tw.gemm(torch.ones(2, 3, device=device), torch.ones(3, 2, device=device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_forward_mode_derivatives_are_not_dropped():
    a = torch.ones(2, 3)
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(square, (a,), (a,))
    with torch.autograd.forward_ad.dual_level():
        assert (square(a) == 3).all()
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            square(torch.autograd.forward_ad.make_dual(a, a))


def test_zeros_without_memory(device):
    assert not square(torch._efficientzerotensor((2, 3), device=device)).any()
