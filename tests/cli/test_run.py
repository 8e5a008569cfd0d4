import re
import subprocess
import sys

import pytest
import torch

from tilework.bench.layer import grid, sizing
from tilework.bench.layer.cases import Shape


@pytest.fixture
def tiny_trial(monkeypatch):
    trial = sizing.Trial(Shape("tiny", 4, 2, 64, 32), 8, torch.float32)
    monkeypatch.setattr(sizing, "choose_trial", lambda device: trial)


@pytest.mark.no_interpreter
def test_a_real_shape_is_checked_and_timed(tilework, device):
    result = tilework("run", "--device", device)
    assert result.exit_code == 0, result.output
    # Each row: tokens, our time, PyTorch's time, the speed-up and the error.
    rows = re.findall(r"(?:granite|qwen3) +(\d+) +([\d.]+) +([\d.]+) +([\d.]+)x +(\S+)", result.stdout)
    assert len(rows) == 2
    for _, ours, plain, speed_up, error in (map(float, row) for row in rows):
        assert speed_up == pytest.approx(plain / ours, rel=0.02, abs=0.01)
        assert 0 < error < 0.02
    assert "Correct" in result.stdout


@pytest.mark.no_interpreter
def test_a_wrong_result_fails(tilework, device, tiny_trial, wrong_layer):
    result = tilework("run", "--device", device)
    assert result.exit_code == 1
    assert "tilework failed at model tiny, tokens 8: wrong result: error 0.1" in result.stderr
    assert "Correct" not in result.stdout


def test_too_little_memory_is_reported(tilework, tiny_trial, monkeypatch):
    monkeypatch.setattr(grid, "free_bytes", lambda device: 1000)
    result = tilework("run")
    assert result.exit_code == 1
    assert re.fullmatch(r"Timing tiny at 8 tokens needs .* is free on \S+\n", result.stderr)


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "[/bold]"])
def test_an_unknown_device_is_refused(refusal, name):
    assert refusal("run", "--device", name).startswith(f"This machine has no device {name}: try cpu")


def test_help_lists_the_commands():
    result = subprocess.run([sys.executable, "-m", "tilework.cli", "--help"], capture_output=True, text=True)
    assert result.returncode == 0
    assert {"run", "generate", "bench"} <= set(re.findall(r"^  (\w+)", result.stdout, re.MULTILINE))
