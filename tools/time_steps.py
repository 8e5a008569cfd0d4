"""Time training steps, which no CUDA graph holds: by the GPU's time, and by the wall clock."""

import statistics
import time

import torch

STEPS, TURNS = 8, 5


def microseconds(step, count=STEPS, on_gpu=True):
    """Of a step, in a burst after a pause. For the GPU's time, it spins until the host is well ahead."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(0.015 * count)  # a GPU under steady load lowers its clocks
    if on_gpu:
        torch.cuda._sleep(16_000_000 * count)
    began = time.perf_counter()
    start.record()
    for _ in range(count):
        step()
    end.record()
    torch.cuda.synchronize()
    return (start.elapsed_time(end) * 1e3 if on_gpu else (time.perf_counter() - began) * 1e6) / count


def times_in_turns(steps):
    """By name, a sentence with each step's median times."""
    cases = [(name, on_gpu) for on_gpu in (True, False) for name in steps]
    turns = [[microseconds(steps[name], on_gpu=on_gpu) for name, on_gpu in cases] for _ in range(TURNS)]
    times = dict(zip(cases, map(statistics.median, zip(*turns, strict=True)), strict=True))
    return {
        name: f"{times[name, True]:.0f} us on the GPU, {times[name, False]:.0f} by the clock"
        for name in steps
    }
