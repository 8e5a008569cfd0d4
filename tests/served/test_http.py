"""A real `vllm serve` on a GPU, with compilation and CUDA graphs, asked over HTTP on the loopback."""

import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.gpu

WRITER = Path(__file__).parents[2] / "tools" / "random_checkpoints.py"
LENGTHS = [1, 2, 7, 16, 33, 100, 129, 300, 511, 700, 1500, 3000] * 2
OPTIONS = [
    *("--enable-sleep-mode", "--no-enable-prefix-caching"),
    *("--max-model-len", "4096", "--max-num-batched-tokens", "4096", "--max-num-seqs", "32"),
    *("--kv-cache-memory-bytes", str(2**29), "--gpu-memory-utilization", "0.01"),  # others share the GPU
]


class Server:
    def __init__(self, folder, switch):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", folder.with_name("log")
        self.kernels = folder.with_name("kernels")  # Triton's cache, which shows each kernel that is compiled
        environment = {
            "TILEWORK_VLLM": switch,
            "TRITON_CACHE_DIR": str(self.kernels),
            "VLLM_SERVER_DEV_MODE": "1",
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, *OPTIONS]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(port)],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with its engine
        self.process.wait()

    def wait(self):
        for _ in range(600):
            assert self.process.poll() is None, self.log.read_text()[-8000:]
            try:
                return urllib.request.urlopen(f"{self.url}/health", timeout=10).close()
            except OSError:
                time.sleep(1)
        pytest.fail("the server did not start")

    def post(self, path, **body):
        request = urllib.request.Request(
            f"{self.url}/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.loads(response.read() or "null")

    def answer(self, length, steps=8):
        """The greedy tokens after a random prompt, and their log-probabilities."""
        prompt = random.Random(length).choices(range(100_000), k=length)
        sampling = {"temperature": 0, "max_tokens": steps, "ignore_eos": True, "logprobs": 0}
        (choice,) = self.post("v1/completions", prompt=prompt, **sampling)["choices"]
        return choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]

    def answers(self):
        """One at a time, so that each step has the same batch, and so the same bits."""
        return [self.answer(length) for length in (1, 33, 700)]

    def reload(self, folder):
        self.post("collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})

    def our_kernels(self):
        """A kernel's IR names its source files."""
        return {
            each.parent for each in self.kernels.rglob("*.source") if "/tilework/tile/" in each.read_text()
        }


def swap_first_experts(folder, out):
    """The same checkpoint, except that each expert of the first layer has its neighbour's tensors."""
    name = "layer-0.safetensors"
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns(name), copy_function=os.link)
    renamed = {
        re.sub(r"(?<=\.experts\.)\d+", lambda expert: str(int(expert[0]) ^ 1), key): tensor
        for key, tensor in load_file(folder / name).items()
    }
    save_file(renamed, out / name, {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "layers", "switch"),
    [("bf16", 12, "1"), ("bf16", 2, "bf12"), ("fp8-block", 2, "1"), ("int4", 2, "1")],
)
def test_a_server_answers_the_same_under_load_and_after_reloading_and_sleep(tmp_path, kind, layers, switch):
    first, other = tmp_path / "first", tmp_path / "other"
    subprocess.run([sys.executable, WRITER, kind, first, f"--layers={layers}"], check=True)
    with Server(first, switch) as server:
        swap_first_experts(first, other)
        server.wait()
        log, compiled = server.log.read_text(), server.our_kernels()
        assert "run on Tilework" in log and "stay with vLLM" not in log and "Capturing CUDA graphs" in log
        assert len(compiled) > 10

        with ThreadPoolExecutor(len(LENGTHS)) as clients:
            together = list(clients.map(server.answer, LENGTHS))
        assert all(len(tokens) == 8 for tokens, _ in together)
        # Random weights leave the best tokens close, so another batch's rounding may swap them.
        alone = {length: server.answer(length, 1) for length in set(LENGTHS)}
        gaps = [abs(each[1][0] - alone[length][1][0]) for length, each in zip(LENGTHS, together, strict=True)]
        assert sum(gaps) / len(gaps) < 0.1, gaps
        assert server.our_kernels() == compiled

        before = server.answers()
        server.reload(other)
        assert all(new != old for new, old in zip(server.answers(), before, strict=True))
        server.reload(first)
        assert server.answers() == before, "after reloading"
        server.post("sleep?level=1")
        server.post("wake_up")
        assert server.answers() == before, "after sleeping"
        server.post("sleep?level=2")
        server.post("wake_up?tags=weights")
        server.reload(first)
        server.post("wake_up?tags=kv_cache")
        assert server.answers() == before, "after discarding the weights"
