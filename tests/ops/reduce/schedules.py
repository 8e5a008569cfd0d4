"""Both of the reduction's schedules, and the comparison with the oracle."""

from dataclasses import replace

import pytest
import torch

import oracles
import tilework as tw
from support import INTERPRETED, dirty_memory

_SCHEDULES = {
    "whole_rows": {"splits": 1},
    "shared_rows": {"splits": 3},
    "atomic": {"splits": 3, "atomic": True},
}
_PARAMS = [pytest.param(edits, id=name, marks=pytest.mark.no_twin) for name, edits in _SCHEDULES.items()]
both_schedules = pytest.mark.parametrize("schedule", [pytest.param(None, id="default"), *_PARAMS[:2]])
every_schedule = pytest.mark.parametrize("schedule", [pytest.param(None, id="default"), *_PARAMS])


def run(x, reductions, dim, schedule=None, **keywords):
    policy = None
    if schedule is not None:
        policy = replace(tw.explain(tw.multi_reduce, x, reductions, dim, **keywords).policy, **schedule)
        if INTERPRETED and x.numel() < 2**14:  # it merges a tile's places one by one
            policy = replace(policy, rows=min(policy.rows, 4), width=min(policy.width, 8))
    with dirty_memory():
        return tw.multi_reduce(x, reductions, dim, policy=policy, **keywords)


def check(x, names, dims, schedule=None, **keywords):
    results = run(x, names, dims, schedule, **keywords)
    for name, result in zip(names, results, strict=True):
        expected = oracles.reduce(x, name, dims, keywords.get("correction", 1))
        if not expected.is_floating_point():
            assert result.dtype == torch.int64 and torch.equal(result, expected), name
            continue
        # A sum's error follows the sizes of its terms, which may cancel.
        scale = oracles.reduce(x.double().abs(), name, dims) if name in ("sum", "mean") else expected.abs()
        scale = scale + 1 if name == "logsumexp" else scale
        same = (result.double() == expected) | (result.isnan() & expected.isnan())
        assert (result.dtype, result.shape) == (torch.float32, expected.shape), name
        assert (same | (expected.isfinite() & ((result - expected).abs() <= 1e-5 * scale))).all(), name
    return results
