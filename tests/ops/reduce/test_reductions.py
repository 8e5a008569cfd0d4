"""A caller's own Reductions."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tilework as tw
from ops.reduce.schedules import both_schedules, every_schedule, run
from tilework.pointwise import tracer


@every_schedule
def test_padding_never_passes_through_map_and_finish_runs_once(device, schedule):
    x = torch.rand(3, 101, device=device) + 1
    of_exponentials = tw.Reduction(torch.add, 0, torch.exp, lambda total, count: total.sqrt() + count)
    harmonic_mean = tw.Reduction(torch.add, 0, torch.reciprocal, lambda total, count: count / total)
    first, second = run(x, [of_exponentials, harmonic_mean], 1, schedule)
    torch.testing.assert_close(first, x.exp().sum(1).sqrt() + 101)
    torch.testing.assert_close(second, 1 / x.reciprocal().mean(1))


@every_schedule
def test_totals_are_joined_by_merge(device, schedule):
    x = torch.randn(70, 5, device=device)
    squares = tw.Reduction(lambda total, x: total + x * x, 0, merge=torch.add)
    positives = tw.Reduction(torch.add, 0, map=lambda x: x > 0)
    first, second = run(x, [squares, positives], 0, schedule)
    torch.testing.assert_close(first, x.square().sum(0))
    torch.testing.assert_close(second, (x > 0).sum(0))


def keep_two(best, x):
    return torch.maximum(best[0], x), torch.maximum(best[1], torch.minimum(best[0], x))


SECOND_LARGEST = tw.Reduction(
    keep_two,
    (-torch.inf, -torch.inf),
    finish=lambda best, count: best[1],
    merge=lambda best, other: keep_two(keep_two(best, other[0]), other[1]),
)


@both_schedules
def test_a_tuple_a_boolean_and_an_index(device, schedule):
    x = torch.randn(4, 3, 30, device=device)
    any_large = tw.Reduction(torch.logical_or, False, map=lambda x: x > 2.3)
    moment = tw.Reduction(torch.add, 0, map=torch.mul, indexed=True)
    second, large, weighted = run(x, [SECOND_LARGEST, any_large, moment], (0, 2), schedule)
    rows = x.transpose(0, 1).flatten(1)
    assert torch.equal(second, rows.topk(2).values[:, 1])
    torch.testing.assert_close(large, (rows > 2.3).any(1))
    torch.testing.assert_close(weighted, (rows * torch.arange(120, device=device)).sum(1), rtol=0, atol=1e-2)


def test_a_changed_capture_is_seen(device):
    x, limit = torch.arange(10.0, device=device), 2
    above = tw.Reduction(torch.add, 0, map=lambda x: x > limit)
    assert tw.multi_reduce(x, [above], 0)[0] == 7
    limit = 6
    assert tw.multi_reduce(x, [above], 0)[0] == 3


def test_equal_states_are_kept_once():
    def parts(*reductions):
        policy = tw.ReducePolicy(1, 128, 4, 1, splits=2)
        x = torch.empty(9, 999, device="meta")
        return len(tw.explain(tw.multi_reduce, x, reductions, 1, policy=policy, gpu="h100").workspace)

    assert parts("sum", "mean", tw.Reduction(lambda a, b: a + b, 0, finish=torch.mul)) == 1
    assert parts("sumsq", "norm", "rms") == 1
    assert parts("var", "std") == 4
    assert parts("sum", "mean", "max", "absmax", "rms") == 4


@pytest.mark.no_interpreter
@torch._dynamo.config.patch(error_on_recompile=True)
def test_under_torch_compile(device, monkeypatch):
    def statistics(x):
        below = tw.Reduction(torch.add, 0, map=lambda x: x < 0.5)
        return tw.multi_reduce(x, ["var", "argmax", SECOND_LARGEST, below], 0)

    torch.compiler.reset()
    monkeypatch.setattr(tracer, "_texts", {})  # so the named reductions are traced inside the fake call
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(statistics, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 64, 300):
        x = torch.randn(tokens, 24, device=device)
        expected = x.var(0), x.argmax(0), x.topk(2, 0).values[1], (x < 0.5).sum(0)
        torch.testing.assert_close(compiled(x), expected)


def test_a_first_call_under_a_dispatch_mode(device, monkeypatch):
    monkeypatch.setattr(tracer, "_texts", {})
    x = torch.randn(3, 17, device=device)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(tw.multi_reduce(x, ["std"], 1)[0], x.std(1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"combine": None}, TypeError, "combine is of type NoneType; pass a function"),
        ({"identity": torch.zeros(())}, TypeError, "pass a number or a tuple of numbers"),
        ({"identity": (0, 0)}, ValueError, "pass finish="),
        ({"indexed": True}, ValueError, "pass map="),
        ({"map": lambda x: (x, x)}, ValueError, "pass merge="),
        ({"map": lambda x: x.cumsum(0)}, ValueError, "Cannot trace map: it uses cumsum"),
        ({"combine": max}, ValueError, "Cannot trace combine: it branches"),
        ({"merge": lambda a, b: (a, b)}, ValueError, "merge returns 2 tensors"),
        ({"finish": lambda total: total}, ValueError, "Cannot trace finish: .* 1 positional argument"),
        ({"finish": lambda total, count: (total, count)}, ValueError, "finish returns several"),
    ],
)
def test_bad_reductions(arguments, error, message):
    with pytest.raises(error, match=message):
        tw.multi_reduce(
            torch.ones(3), [tw.Reduction(**{"combine": torch.add, "identity": 0, **arguments})], 0
        )
