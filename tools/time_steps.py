"""Time training steps, which no CUDA graph holds: by the GPU's time, and by the wall clock."""

import statistics
import time

import torch

_STEPS, _TURNS = 8, 3
_PAUSE = 0.06  # seconds. A GPU under steady load lowers its clocks


def wall_microseconds(step):
    time.sleep(_PAUSE)
    start = time.perf_counter()
    for _ in range(_STEPS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / _STEPS * 1e6


def gpu_microseconds(step):
    """The sum of a step's kernels, in the same burst, so that the card slows as much for both."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_microseconds(step)
    return sum(each.device_time for each in profile.events() if each.device_type.name == "CUDA") / _STEPS


def times_in_turns(steps):
    """By name, each step's median times in words. The clock goes first: a profiler slows later launches."""
    torch.cuda.synchronize()
    medians = [
        map(statistics.median, zip(*[list(map(timer, steps.values())) for _ in range(_TURNS)], strict=True))
        for timer in (wall_microseconds, gpu_microseconds)
    ]
    return {
        name: f"{on_gpu:.0f} us on the GPU, {wall:.0f} by the clock"
        for name, wall, on_gpu in zip(steps, *medians, strict=True)
    }
