"""Choose a real model's layer that this machine can check and time in a few seconds."""

import timeit
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tilework.bench.layer.cases import SHAPES, Shape
from tilework.bench.layer.grid import bytes_needed
from tilework.bench.machine import free_bytes

_CPU_CALL_SECONDS = 0.04  # timing a contender takes about 20 calls


class Trial(NamedTuple):
    shape: Shape
    batch_tokens: int
    dtype: torch.dtype


def choose_trial(device: torch.device) -> Trial:
    """The largest trial that takes no more than half the free memory, or else the smallest."""
    trials = _gpu_trials(device) if device.type == "cuda" else _cpu_trials()
    room = free_bytes(device) // 2
    return next((trial for trial in trials if bytes_needed(*trial) <= room), trials[-1])


def _gpu_trials(gpu: torch.device) -> list[Trial]:
    with torch.cuda.device(gpu):
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return [Trial(SHAPES[model], tokens, dtype) for model in ("qwen3", "granite") for tokens in (1024, 128)]


def _cpu_trials() -> list[Trial]:
    shape = SHAPES["granite"]
    # Without instructions for it, bf16 is many times slower than fp32.
    rates = {dtype: _cpu_flops_per_second(shape, dtype) for dtype in (torch.bfloat16, torch.float32)}
    dtype = torch.bfloat16 if 2 * rates[torch.bfloat16] > rates[torch.float32] else torch.float32
    quick = [tokens for tokens in (1024, 256, 64) if shape.flops(tokens) / rates[dtype] <= _CPU_CALL_SECONDS]
    return [Trial(shape, tokens, dtype) for tokens in (*quick, 16)]


def _cpu_flops_per_second(shape: Shape, dtype: torch.dtype) -> float:
    x = torch.ones(32, shape.hidden, dtype=dtype)
    weight = torch.ones(shape.intermediate, shape.hidden, dtype=dtype)
    seconds = min(timeit.repeat(lambda: F.linear(x, weight), number=1, repeat=5))
    return 2 * len(x) * weight.numel() / seconds
