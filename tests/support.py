"""What the tests share: published sizes, awkward tensors and the comparison with an oracle."""

import contextlib
import json
import os
import warnings
from pathlib import Path

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# A row's error over its length. A result that is rounded three times stays under half of these.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

_SIZES = json.loads(Path(__file__).with_name("sizes.json").read_text())


def sizes(operator, too_large_to_interpret=lambda *case: False):
    """Parametrize over the sizes that Composable Kernel and AITER test an operator at."""
    table = _SIZES[operator]
    cases = [
        pytest.param(*case, marks=[pytest.mark.no_interpreter] if too_large_to_interpret(*case) else [])
        for case in table["cases"]
    ]
    return pytest.mark.parametrize(table["columns"], cases)


def assert_rows_close(actual, expected, dtype=None):
    """Each row is judged alone, so that a wrong one cannot hide among many. A zero row must be exact."""
    assert actual.shape == expected.shape
    expected = expected.to(actual.device, torch.float64)
    error = (actual.double() - expected).norm(dim=-1)
    allowed = TOLERANCES[dtype or actual.dtype] * expected.norm(dim=-1)
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{wrong.sum()} rows are wrong, by up to {(error / allowed).max()} tolerances"


_GUARD_BYTES = 512


@contextlib.contextmanager
def dirty_memory():
    """Inside, `torch.empty` returns NaN, 127 or all ones, where fresh pages would be zero. Each tensor lies
    between two guard regions, which must be unchanged at the end."""
    empty, guards = torch.empty, []

    def dirty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if (
            type(tensor) is torch.Tensor
            and not (tensor.is_meta or tensor.requires_grad)
            and tensor.nbytes < 2**26
        ):
            whole = torch.full(
                (tensor.nbytes + 2 * _GUARD_BYTES,), 0x5A, dtype=torch.uint8, device=tensor.device
            )
            guards.extend([whole[:_GUARD_BYTES], whole[-_GUARD_BYTES:]])
            tensor.set_(
                whole.untyped_storage(), _GUARD_BYTES // tensor.itemsize, tensor.shape, tensor.stride()
            )
        return tensor.fill_(
            torch.nan if tensor.is_floating_point() else 255 if tensor.dtype == torch.uint8 else 127
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", dirty)
        yield
    assert all((guard == 0x5A).all() for guard in guards), "something wrote outside its tensor"


@contextlib.contextmanager
def no_synchronisation():
    with warnings.catch_warnings(action="ignore"):  # the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _copy_into(tensor, rows, columns, cut):
    junk = torch.nan if tensor.is_floating_point() else 99
    view = cut(torch.full((*tensor.shape[:-2], rows, columns), junk, device=tensor.device).to(tensor.dtype))
    return view.copy_(tensor)


# The same values in other strides, with junk in the gaps.
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.mT.contiguous().mT,
    "column_slice": lambda t: _copy_into(t, t.shape[-2], t.shape[-1] + 7, lambda wide: wide[..., 3:-4]),
    "alternate_rows": lambda t: _copy_into(t, 2 * t.shape[-2], t.shape[-1], lambda tall: tall[..., ::2, :]),
    "alternate_columns": lambda t: _copy_into(t, t.shape[-2], 2 * t.shape[-1], lambda wide: wide[..., ::2]),
}


def gradients(function, tensors, upstream=None):
    """The result, and its gradients with respect to copies of `tensors` in the same strides."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    upstream = torch.randn(out.shape, device=out.device).to(out.dtype) if upstream is None else upstream
    with dirty_memory():
        return upstream, torch.autograd.grad(out, leaves, upstream.to(out.dtype), materialize_grads=True)


def assert_gradients_match(ours, exact, tensors, dtype):
    """Against autograd in float64. A gradient that is exactly zero there, as a whole matrix, must be here."""
    with dirty_memory():
        upstream, found = gradients(ours, tensors)
    _, expected = gradients(exact, [tensor.double() for tensor in tensors], upstream)
    for place, (tensor, actual, wanted) in enumerate(zip(tensors, found, expected, strict=True)):
        assert actual.dtype == tensor.dtype, place
        actual, wanted = (torch.atleast_2d(each).flatten(-2) for each in (actual, wanted))
        assert_rows_close(actual, wanted, dtype)
