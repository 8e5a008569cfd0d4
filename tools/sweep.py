"""Time an operator under many Policies, launch by launch. This is how the default Policies' rules are found.

A sweep is a list of Cells. Every kernel is first compiled on all cores, from tensors on the meta device, and
then each Policy is timed in a CUDA graph and its output compared with that of the cell's first.
"""

import functools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton

import tilework as tw
from tilework.runtime.compiler import _Signature, compile_launch
from tilework.runtime.gpu import named_gpu
from tilework.runtime.plan import Plan

GPU = os.environ.get("SWEEP_GPU", "h100")


class Cell(NamedTuple):
    name: str
    call: Callable[..., Any]  # call(*arguments, policy=...)
    inputs: Callable[[str], list[tuple]]  # for a device, the arguments of each call in one pass
    policies: Callable[[Any], dict[str, Any]]  # from the default Policy, those to try


def sweep(cells: Sequence[Cell], shown: int = 99) -> None:
    trials = [dict(_trials(cell)) for cell in cells]
    _compile_all([launch for plans in trials for plan in plans.values() for launch in plan.launches])
    if not torch.cuda.is_available():
        return
    for cell, plans in zip(cells, trials, strict=True):
        inputs, first, rows = cell.inputs("cuda"), None, []
        for label, plan in plans.items():
            try:
                output, times = _time(cell, inputs, plan.policy)
            except ValueError:  # more shared memory than there is
                continue
            first = output if first is None else first
            error = ((output - first).norm() / first.norm()).item()
            rows.append((times, label if error < 0.02 else f"{label} WRONG {error:.2g}"))
        print(f"== {cell.name}")
        for place, (times, label) in enumerate(sorted(rows)):
            if place < shown or label == "default" or "WRONG" in label:
                print(f"{times[0]:8.2f} |", *(f"{each:.1f}" for each in times[1:]), "|", label, flush=True)


def _trials(cell: Cell) -> Iterator[tuple[str, Plan]]:
    explain = functools.partial(tw.explain, cell.call, *cell.inputs("meta")[0], gpu=GPU)
    default = explain(policy=None)
    yield "default", default
    for label, policy in cell.policies(default.policy).items():
        if os.environ.get("SWEEP_SKIP", "\n") in label:
            continue
        try:
            yield label, explain(policy=policy)
        except ValueError:  # it does not suit this cell
            continue


_pending: list[Any] = []  # the workers inherit these by forking


def _compile_all(launches: list[Any]) -> None:
    distinct = {(each.kernel, _Signature(each).key(), each.warps, each.stages): each for each in launches}
    _pending[:] = distinct.values()
    print(f"{len(_pending)} kernels", flush=True)
    if os.environ.get("SWEEP_COUNT_ONLY"):
        raise SystemExit
    started = time.perf_counter()
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, range(len(_pending)), chunksize=1)
    print(f"compiled in {time.perf_counter() - started:.0f} s", flush=True)


def _compile(place: int) -> None:
    try:
        kernel = compile_launch(_pending[place], named_gpu(GPU))
    except ValueError:
        return
    if torch.cuda.is_available():  # some releases build a launcher in C for each kernel
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def _time(cell: Cell, inputs: list[tuple], policy: Any) -> tuple[torch.Tensor, list[float]]:
    """The last output, and the microseconds of the whole call followed by those of each launch alone."""
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run, torch.no_grad():
        outputs = [cell.call(*arguments, policy=policy) for arguments in inputs]
    calls = [(call.args[0]._runners[call.args[2]], call.args[1]) for call in run.call_args_list]
    run.reset_mock()
    output = (outputs[-1] if torch.is_tensor(outputs[-1]) else outputs[-1][0]).float().clone()
    count = len(calls[0][0])
    parts = [slice(None), *(slice(place, place + 1) for place in range(count if count > 1 else 0)[::-1])]
    # Last launch first: one that works in place spoils, when repeated, what the next would read.
    whole, *alone = (_replay(calls, part) for part in parts)
    return output, [whole, *alone[::-1]]


def _replay(calls: list[tuple], part: slice) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capturing_stream()):
        graph.capture_begin()
        for runners, tensors in calls:
            for runner in runners[part]:
                runner(tensors)
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(marks[place].elapsed_time(marks[place + 1]) for place in range(3))
    time.sleep(min(0.03, 4 * milliseconds / 1e3))  # a card under steady load slows down
    return milliseconds * 1e3 / len(calls)


_capturing_stream = functools.cache(torch.cuda.Stream)
