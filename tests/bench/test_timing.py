import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from tilework.bench import timing
from tilework.bench.timing import Check, measure, relative_error

pytestmark = pytest.mark.no_interpreter

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a contender says so."""
    clock = SimpleNamespace(now=0.0, pause=lambda: None)
    fake = SimpleNamespace(perf_counter=lambda: clock.now, sleep=lambda seconds: clock.pause())
    monkeypatch.setattr(timing, "time", fake)
    return clock


def taking(clock, milliseconds):
    def contender():
        clock.now += next(milliseconds) / 1e3

    return contender


def test_the_figure_is_a_calls_median_without_warm_up_or_outliers(clock):
    contenders = {
        "steady": taking(clock, itertools.repeat(2)),
        "compiles": taking(clock, itertools.chain([9000], itertools.repeat(1))),
        "stalls": taking(clock, itertools.chain([3] * 25, [500], itertools.repeat(3))),
    }
    results = measure(contenders, device=CPU)
    assert [result.microseconds for result in results.values()] == pytest.approx([2000, 1000, 3000])
    assert results["compiles"].spread == pytest.approx(0, abs=1e-6)
    assert results["stalls"].spread > 10


def test_contenders_rotate_who_goes_first(clock):
    log = []
    clock.pause = lambda: log.append(None)

    def contender(name):
        clock.now += 1e-3
        log.append(name)

    measure({name: lambda name=name: contender(name) for name in "abc"}, device=CPU)
    bursts = [name for before, name in itertools.pairwise(log) if before is None]
    assert "".join(bursts) == "abc" + "bca" + "cab" + "abc"


@pytest.mark.parametrize("graph", [True, False])
def test_only_right_contenders_get_a_time(device, graph, monkeypatch):
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    inputs = [(torch.randn(50, 8, device=device),) for _ in range(3)]
    expected = 2 * inputs[-1][0]
    one_bad_row = torch.full((50, 1), 2.0, device=device)
    one_bad_row[17] = 2.1

    def raises(x):
        raise RuntimeError("no kernel")

    contenders = {
        "raises": raises,
        "right": lambda x: x + x,
        "one bad row": lambda x: x * one_bad_row,
        "stale": lambda x: 2 * inputs[0][0],
        "nan": lambda x: x * math.nan,
        "broadcasts": lambda x: 2 * x[None],
    }
    check = Check(lambda output: relative_error(output, expected), tolerance=0.02)
    results = measure(contenders, inputs, check=check, device=device, graph=graph)

    assert list(results) == list(contenders)
    right = results.pop("right")
    assert right.microseconds > 0 and (right.error, right.failure) == (0, None)
    assert all(result.microseconds is None for result in results.values())
    assert results["raises"].failure == "RuntimeError: no kernel"
    assert results["one bad row"].failure == "wrong result: error 0.05, tolerance 0.02"
    assert results["stale"].failure.startswith("wrong result")
    assert results["nan"].failure.startswith("wrong result: error nan")
    assert "shape (1, 50, 8)" in results["broadcasts"].failure


def test_a_contender_that_breaks_midway_leaves_the_others(clock):
    contenders = {"breaks": taking(clock, iter([1] * 40)), "steady": taking(clock, itertools.repeat(1))}
    results = measure(contenders, device=CPU)
    assert results["breaks"].microseconds is None and results["breaks"].failure.startswith("StopIteration")
    assert results["steady"].microseconds == pytest.approx(1000)


@pytest.mark.gpu
def test_a_contender_that_synchronises_fails_without_spoiling_the_others():
    x = torch.ones(8, device="cuda")
    results = measure({"waits": lambda: x.sum().item(), "queues": lambda: x + 1})
    assert "synchroniz" in results["waits"].failure
    assert results["queues"].microseconds > 0


@pytest.mark.gpu
def test_extra_memory_is_the_peak_and_not_only_the_output():
    x = torch.ones(2**18, device="cuda")
    assert measure({"two": lambda: (x + 1) * 2})["two"].extra_bytes == 2 * x.nbytes
