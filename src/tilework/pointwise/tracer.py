"""`trace`, and the cache that makes it cheap enough to call on every eager call."""

from collections.abc import Hashable

import torch

from tilework.pointwise.fingerprint import fingerprint
from tilework.pointwise.program import DTYPE_NAMES, DTYPES
from tilework.pointwise.record import Function, probe_shapes, record
from tilework.runtime import private

CACHE_SIZE = 1024

_texts: dict[Hashable, str] = {}  # it has no lock, because a fork could leave one held


def trace(
    fn: Function,
    dtypes: tuple[torch.dtype, ...],
    name: str = "activation",
    width: int | None = None,
    derivative: bool = False,
) -> str:
    """The text of the program that `fn` computes on positional arguments of these dtypes.

    `fn` returns a tensor or a tuple of them, each element computed from the same element of each argument.
    It can capture numbers but not tensors, and take up to 512 steps. Anything else raises a TraceError
    that calls it `name`. `width` is the size of the arguments' last dimension, for a function that cares.

    With `derivative`, the program takes the result's gradient last, and returns one for each argument.
    """
    if torch.compiler.is_dynamo_compiling():
        # Imported here because importing Dynamo takes a second.
        from tilework.pointwise.dynamo import trace_in_dynamo

        _check(fn, dtypes, name)
        text = trace_in_dynamo(fn, dtypes, name, width, derivative)
        return text or private.disable_dynamo(trace)(fn, dtypes, name, width, derivative)

    summary = fingerprint(fn)
    key = (summary, dtypes, width, derivative, torch.get_default_dtype())
    text = _texts.get(key)
    if text is None:
        _check(fn, dtypes, name)
        text = record([(fn, shape) for shape in probe_shapes(width)], dtypes, name, derivative)
        # A capture may have changed while the function ran.
        if summary is not None and summary == fingerprint(fn):
            _texts[key] = text
            for oldest in list(_texts)[:-CACHE_SIZE]:
                _texts.pop(oldest, None)
    return text


def _check(fn: Function, dtypes: tuple[torch.dtype, ...], name: str) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be a function of tensors, got {type(fn).__name__}.")
    if not dtypes or any(dtype not in DTYPE_NAMES for dtype in dtypes):
        raise TypeError(f"{name} must take one or more of {', '.join(DTYPES)}, got {dtypes}.")
