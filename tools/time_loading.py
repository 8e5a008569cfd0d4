"""Time loading a checkpoint, by stock transformers and by Tilework, and find the memory that each takes.

Usage: python tools/time_loading.py [--device cuda] [--layers 7] [--scheme int4] [model]

Without a model, it writes a random one of Qwen3-30B-A3B's shapes: 1.2 GB a layer, in shards of 2 GB.
Memory is measured in a new process for each loader. For the time they take turns in one, with the files in
the page cache. Linux only.
"""

import argparse
import gc
import multiprocessing
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import transformers

import tilework.hf

QWEN3 = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}


def anonymous_bytes() -> int:
    """Memory that no file backs, so without the checkpoint's mapped pages."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def write_random(folder: str, layers: int, device: str) -> None:
    config = transformers.Qwen3MoeConfig(**QWEN3, num_hidden_layers=layers, vocab_size=32768)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")


def load(label: str, name: str, device: str) -> torch.nn.Module:
    """`label` is "stock", "tilework" or a scheme."""
    if label == "stock":
        return transformers.AutoModelForCausalLM.from_pretrained(name, device_map=device)
    return tilework.hf.load(name, device=device, scheme=None if label == "tilework" else label)


def measure_time(labels: list[str], name: str, device: str) -> None:
    seconds: dict[str, list[float]] = {label: [] for label in labels}
    for label in [*labels, *reversed(labels)] * 3:
        start = time.perf_counter()
        model = load(label, name, device)
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        seconds[label].append(time.perf_counter() - start)
        del model
        gc.collect()
        torch.cuda.empty_cache()
    for label, (_, *warm) in seconds.items():
        print(
            f"{label}: {statistics.median(warm):.2f} s, from {min(warm):.2f} to {max(warm):.2f}", flush=True
        )


def measure_memory(label: str, name: str, device: str) -> None:
    is_gpu = torch.empty(1, device=device).is_cuda  # which also starts CUDA
    samples, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            samples.append(anonymous_bytes())

    threading.Thread(target=sample, daemon=True).start()
    model = load(label, name, device)
    done.set()
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    gpu = f", GPU's peak {torch.cuda.max_memory_allocated() / 1e9:.2f} GB" if is_gpu else ""
    host = (max(samples) - samples[0]) / 1e9
    print(
        f"{label}: model {size / 1e9:.2f} GB, anonymous host peak {host:.2f} GB{gpu}",
        flush=True,
    )


def alone(function: object, *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=7)
    parser.add_argument("--scheme", default="int4")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not given.model:
            alone(write_random, folder, given.layers, given.device)
        labels = ["stock", "tilework", given.scheme]
        for label in labels:
            alone(measure_memory, label, given.model or folder, given.device)
        alone(measure_time, labels, given.model or folder, given.device)


if __name__ == "__main__":
    main()
