"""ExpertParallel in real processes. One group runs all the scenarios, since starting it is the slow part."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilework as tw
from moe.layers import random_experts

ROOT = Path(__file__).parents[2]


def torchrun(processes, *arguments):
    command = [
        "torch.distributed.run",
        "--nproc-per-node",
        processes,
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    paths = os.pathsep.join(
        [str(ROOT / "src"), str(ROOT / "tests"), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    result = subprocess.run(
        [sys.executable, "-m", *map(str, [*command, *arguments])],
        env={**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("processes", "backend"), [(2, "gloo"), (4, "gloo"), pytest.param(1, "nccl", marks=pytest.mark.gpu)]
)
def test_scenarios(processes, backend):
    assert torchrun(processes, "-m", "moe.parallel_scenarios", backend).count("passed") == processes


def test_the_example():
    assert torchrun(2, ROOT / "examples/expert_parallel.py", "--cpu").count("matches one process") == 2


def test_a_group_is_needed():
    layer = tw.ExpertParallel(random_experts(2, 8, 8, torch.float32, "cpu"), [0, 0])
    with pytest.raises(ValueError, match="no process group"):
        layer(torch.zeros(1, 8), torch.zeros(1, 1), torch.zeros(1, 1).int())
