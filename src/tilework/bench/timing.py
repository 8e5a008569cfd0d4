"""Time callables side by side, on the same inputs, and check what they return.

    results = measure({"ours": ours, "theirs": theirs}, [(a0, b0), (a1, b1)])
    results["ours"].microseconds

A pass calls a contender once on each input. On a GPU the pass is one CUDA graph, timed with events, so
launch overhead is left out. Passes run in short bursts after a pause, because a GPU under steady load slows
by 9-16%. Contenders take turns and rotate who goes first. The result is the median pass's time per call.
"""

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Contender = Callable[..., Any]
Inputs = Sequence[tuple[Any, ...]]

COLD_BYTES = 200 * 2**20  # inputs that together take this much do not stay in L2
_ROUNDS = 4
_PAUSE_SECONDS = 0.04
_BURST_SECONDS = 0.03
_FEWEST_PASSES, _MOST_PASSES = 2, 7  # in one burst


@dataclass(frozen=True)
class Check:
    """How to measure the error of the last input's output, and the largest error that passes."""

    error_of: Callable[[Any], float]
    tolerance: float


@dataclass(frozen=True)
class Measurement:
    """One contender's result. One that raised or was wrong has a `failure` and no time."""

    microseconds: float | None = None  # per call
    spread: float | None = None  # (slowest pass - fastest pass) / median
    error: float | None = None
    extra_bytes: int | None = None  # peak GPU memory of the first call, its output included
    failure: str | None = None


@torch.no_grad()
def measure(
    contenders: Mapping[str, Contender],
    inputs: Inputs = ((),) * 10,
    *,
    check: Check | None = None,
    device: torch.device | None = None,
    graph: bool = True,
) -> dict[str, Measurement]:
    """Time `contender(*arguments)` over `inputs`; by default, ten calls without arguments.

    To keep operands out of L2, give inputs that together exceed it. With `graph=False`, and always on a
    CPU, calls are eager and timed by the wall clock.
    """
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    runner_type = _GraphRunner if graph and device.type == "cuda" else _EagerRunner
    runners: dict[str, _EagerRunner] = {}
    results: dict[str, Measurement] = {}

    @contextmanager
    def reporting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            results[name] = Measurement(failure=f"{type(error).__name__}: {error}")
            runners.pop(name, None)

    with torch.cuda.device(device if device.type == "cuda" else -1):
        for name, contender in contenders.items():
            with reporting_failure(name):
                runners[name] = runner_type(contender, inputs, device)
        for turn in range(_ROUNDS):
            for name in _rotated(list(runners), turn):
                time.sleep(_PAUSE_SECONDS)
                with reporting_failure(name):
                    runners[name].burst()
        for name in list(runners):
            with reporting_failure(name):
                results[name] = _summarise(runners[name], check)
    return {name: results[name] for name in contenders}


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest relative L2 error of any row, so that one bad row cannot hide in an average."""
    if output.shape != expected.shape:
        raise ValueError(f"the output has shape {tuple(output.shape)}, not {tuple(expected.shape)}")
    distance = (output.double() - expected.double()).norm(dim=-1)
    length = expected.double().norm(dim=-1).clamp(min=torch.finfo(torch.float64).tiny)
    return (distance / length).max().item()


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most that `work` adds on a GPU. Requested, not allocated: the allocator hands out whole blocks."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    work()
    return torch.cuda.memory_stats().get("requested_bytes.all.peak", 0) - before


class _EagerRunner:
    """Runs one contender's passes and keeps their times."""

    def __init__(self, contender: Contender, inputs: Inputs, device: torch.device) -> None:
        self.contender, self.inputs, self.device = contender, inputs, device
        self.seconds: list[float] = []
        self.extra_bytes = self._first_call()
        self._prepare()
        (estimate,) = self._time_passes(1)
        self.passes_in_burst = min(max(int(_BURST_SECONDS / estimate), _FEWEST_PASSES), _MOST_PASSES)

    def burst(self) -> None:
        self.seconds += self._time_passes(self.passes_in_burst)

    def last_output(self) -> Any:
        return self._call_on_each_input()

    def _first_call(self) -> int | None:
        """Compile whatever the contender needs, and return its peak memory on a GPU."""
        if self.device.type != "cuda":
            self.contender(*self.inputs[0])
            return None
        return peak_bytes(lambda: self.contender(*self.inputs[0]))

    def _prepare(self) -> None:
        """Eager calls need nothing more."""

    def _call_on_each_input(self) -> Any:
        for arguments in self.inputs[:-1]:
            self.contender(*arguments)
        return self.contender(*self.inputs[-1])

    def _time_passes(self, count: int) -> list[float]:
        marks = [self._clock()]
        for _ in range(count):
            self._call_on_each_input()
            marks.append(self._clock())
        return [end - start for start, end in itertools.pairwise(marks)]

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


class _GraphRunner(_EagerRunner):
    """Runs each pass as one replay of a CUDA graph."""

    def last_output(self) -> Any:
        # Zero the outputs first, so that a kernel missing from the graph cannot pass on stale results.
        for part in self.output if isinstance(self.output, tuple | list) else [self.output]:
            if isinstance(part, torch.Tensor):
                part.zero_()
        self.graph.replay()
        return self.output

    def _prepare(self) -> None:
        # Catch synchronisation before capturing: a failed capture would break CUDA for the other contenders.
        with _forbid_synchronisation():
            self._call_on_each_input()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self._call_on_each_input()

    def _time_passes(self, count: int) -> list[float]:
        return time_replays(self.graph, count)


def time_replays(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    """The seconds that each of `count` replays takes, by CUDA events."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    # The replay before the first mark is not timed: it keeps the GPU busy while the host queues the rest.
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]


def _summarise(runner: _EagerRunner, check: Check | None) -> Measurement:
    error = None
    if check is not None:
        error = check.error_of(runner.last_output())
        if math.isnan(error) or error > check.tolerance:
            return Measurement(failure=f"wrong result: error {error:.2g}, tolerance {check.tolerance:.2g}")
    median = statistics.median(runner.seconds)
    return Measurement(
        microseconds=median / len(runner.inputs) * 1e6,
        spread=(max(runner.seconds) - min(runner.seconds)) / median,
        error=error,
        extra_bytes=runner.extra_bytes,
    )


def _rotated(names: list[str], turn: int) -> list[str]:
    return [names[(turn + place) % len(names)] for place in range(len(names))]


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
