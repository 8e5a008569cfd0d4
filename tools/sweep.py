"""Time an operator under many Policies, launch by launch. This is how the default Policies' rules are found.

A sweep is a list of Cells. Every kernel is first compiled on all cores, from tensors on the meta device, and
then each Policy is timed in a CUDA graph and its output compared with that of the cell's first.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import tilework as tw
from tilework.bench.trials import compile_on_all_cores, time_launches
from tilework.runtime.plan import Plan

GPU = os.environ.get("SWEEP_GPU", "h100")


class Cell(NamedTuple):
    name: str
    call: Callable[..., Any]  # call(*arguments, policy=...)
    inputs: Callable[[str], list[tuple]]  # for a device, the arguments of each call in one pass
    policies: Callable[[Any], dict[str, Any]]  # from the default Policy, those to try


def sweep(cells: Sequence[Cell], shown: int = 99) -> None:
    trials = [dict(_trials(cell)) for cell in cells]
    print(compile_on_all_cores(plan for plans in trials for plan in plans.values()), "kernels", flush=True)
    if not torch.cuda.is_available():
        return
    for cell, plans in zip(cells, trials, strict=True):
        inputs, first, rows = cell.inputs("cuda"), None, []
        for label, plan in plans.items():
            try:
                output, whole, alone = time_launches(cell.call, inputs, plan.policy)
            except ValueError:  # more shared memory than there is
                continue
            times = [whole, *alone.values()]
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
        try:
            yield label, explain(policy=policy)
        except ValueError:  # it does not suit this cell
            continue
