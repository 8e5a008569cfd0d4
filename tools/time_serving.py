"""Time vLLM's engine with and without the plugin, and compare their answers. It needs vLLM and a GPU.

Usage: python tools/time_serving.py MODEL [--switches 1 bf12] [--runs 3] [--starts 3]

`random_checkpoints.py` writes a MODEL. Each engine has a process, and all must fit on the GPU at once.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

STOCK = "0"
BATCHES, PROMPT, STEPS, PREFILL = (1, 16, 128), 32, 64, 8192
SETTINGS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": PREFILL + 64,
    "max_num_batched_tokens": PREFILL,
    "max_num_seqs": max(BATCHES),
    "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
}
# vLLM sizes its KV cache from the GPU's free memory, which other engines would be changing.
SHARING_THE_GPU = {"kv_cache_memory_bytes": 2**29, "gpu_memory_utilization": 0.01}


class Worker:
    """The side of an Engine that lives in its process."""

    def prepare(self, switch: str) -> None:
        os.environ.update(TILEWORK_VLLM=switch, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        began = time.perf_counter()
        from vllm import LLM

        self.make, self.importing = LLM, time.perf_counter() - began

    def start(self, model: str, options: dict[str, Any]) -> tuple[float, int]:
        """Seconds, with the import's, and the tokens that the KV cache holds."""
        began = time.perf_counter()
        self.llm = self.make(model, **SETTINGS | options)
        seconds = self.importing + time.perf_counter() - began
        (model,) = self.llm.apply_model(lambda model: model)
        methods = {type(getattr(each, "quant_method", None)).__name__ for each in model.modules()}
        assert ("TileworkMethod" in methods) == (os.environ["TILEWORK_VLLM"] != STOCK), methods
        cache = self.llm.llm_engine.vllm_config.cache_config
        return seconds, cache.num_gpu_blocks * cache.block_size

    def generate(self, batch: int, length: int, steps: int, **options: Any) -> tuple[float, list[Any]]:
        from vllm import SamplingParams

        tokens, draw = range(self.llm.model_config.get_vocab_size()), random.Random(batch * length)
        prompts = [{"prompt_token_ids": draw.choices(tokens, k=length)} for _ in range(batch)]
        sampling = SamplingParams(
            temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False, **options
        )
        began = time.perf_counter()
        outputs = self.llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - began, outputs

    def graph_milliseconds(self, batch: int) -> float:
        """The GPU's time in a decoding step's graph. With few layers, vLLM's Python takes longer."""
        import torch

        replay, spans = torch.cuda.CUDAGraph.replay, []

        def timed(graph: torch.cuda.CUDAGraph) -> None:
            spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            spans[-1][0].record()
            replay(graph)
            spans[-1][1].record()

        torch.cuda.CUDAGraph.replay = timed
        try:
            self.generate(batch, PROMPT, STEPS)
        finally:
            torch.cuda.CUDAGraph.replay = replay
        torch.cuda.synchronize()
        assert len(spans) >= STEPS - 1, "decoding did not run from a graph"
        return statistics.median(start.elapsed_time(end) for start, end in spans[1 - STEPS :])

    def milliseconds(self) -> list[float]:
        prefill = min(self.generate(1, PREFILL, 1)[0] for _ in range(5))
        return [*map(self.graph_milliseconds, BATCHES), prefill * 1e3]

    def log_probabilities(self) -> list[float]:
        """Of each token of prompts whose lengths reach different kernels."""
        outputs = [self.generate(1, length, 1, prompt_logprobs=0)[1][0] for length in (16, 100, 500, 1500)]
        pairs = (zip(each.prompt_token_ids[1:], each.prompt_logprobs[1:], strict=True) for each in outputs)
        return [step[token].logprob for each in pairs for token, step in each]


_WORKER = Worker()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_WORKER, method)(*arguments)


class Engine:
    """`switch` is the value of TILEWORK_VLLM."""

    def __init__(self, switch: str) -> None:
        self.name = "stock" if switch == STOCK else f"TILEWORK_VLLM={switch}"
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.prepared = self.ask("prepare", switch)

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        return self.process.submit(_call, method, *arguments)

    def close(self) -> None:
        self.process.submit(os._exit, 0).exception()  # vLLM's own shutdown is slow
        self.process.shutdown()


def start_together(model: str, switches: Sequence[str], **options: Any) -> list[Engine]:
    engines = [Engine(switch) for switch in switches]
    starts = [engine.ask("start", model, SHARING_THE_GPU | options) for engine in engines]
    for each in (*(engine.prepared for engine in engines), *starts):
        each.result()
    return engines


def compare_answers(engines: Sequence[Engine]) -> None:
    stock, *others = (each.result() for each in [engine.ask("log_probabilities") for engine in engines])
    print(f"Stock's prompt log-probabilities have a deviation of {statistics.stdev(stock):.2f}.")
    for engine, answers in zip(engines[1:], others, strict=True):
        gaps = [abs(ours - theirs) for ours, theirs in zip(answers, stock, strict=True)]
        print(f"{engine.name} differs from them by {statistics.mean(gaps):.4f}, and at most {max(gaps):.3f}.")


def compare_speed(engines: Sequence[Engine], runs: int) -> None:
    times = [[engine.ask("milliseconds").result() for engine in engines] for _ in range(runs)]
    medians = [list(map(statistics.median, zip(*each, strict=True))) for each in zip(*times, strict=True)]
    print(f"Milliseconds a decoding step at batches of {BATCHES}, and a prefill of {PREFILL} tokens:")
    for engine, row in zip(engines, medians, strict=True):
        cells = (f"{ours:.3f} ({stock / ours:.3f}x)" for ours, stock in zip(row, medians[0], strict=True))
        print(f"{engine.name:<24}", *cells, flush=True)


def compare_starts(model: str, engines: Sequence[Engine]) -> None:
    """Each starts alone on the GPU, with the caches on disk that the first engines filled."""
    for engine in engines:
        engine.prepared.result()
    for engine in engines:
        seconds, tokens = engine.ask("start", model, {}).result()
        engine.close()
        print(f"{engine.name} starts in {seconds:.1f} s, with a KV cache of {tokens:,} tokens.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--switches", nargs="+", default=["1"], help="values of TILEWORK_VLLM")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--starts", type=int, default=3)
    given = parser.parse_args()
    switches = [STOCK, *given.switches]
    engines = start_together(given.model, switches)
    (eager,) = start_together(given.model, [STOCK], enforce_eager=True)
    eager.name = "Stock with --enforce-eager"
    compare_answers([*engines, eager])
    eager.close()
    compare_speed(engines, given.runs)
    for engine in engines:
        engine.close()
    compare_starts(given.model, [Engine(switch) for switch in switches * given.starts])


if __name__ == "__main__":
    main()
