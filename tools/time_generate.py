"""Time a decoding step of `generate` at batch 1, on random weights of Granite-3.1-1B-A400M's shapes.

Usage: python tools/time_generate.py [contender ...]

`CONTENDERS[name]()` builds and warms one, and returns a function that gives the milliseconds of a step.
"""

import copy
import itertools
import statistics
import sys
import time
from functools import partial

import torch
from time_models import MODELS
from transformers import AutoModelForCausalLM

from tilework.hf._generating import generate_and_explain

CONFIG, DEVICE = MODELS["Granite-3.1-1B-A400M"], "cuda"
PROMPT, NEW = 64, 64


class Arrivals(list):
    """A streamer. `generate` hands it each token on the host, so the GPU has finished that step."""

    def put(self, tokens):
        self.append(time.perf_counter())

    def end(self):
        pass


def stock(model, *args, **keywords):
    model.generate(*args, **keywords)


def ours(model, *args, **keywords):
    _, why_not = generate_and_explain(model, *args, **keywords)
    if why_not:
        raise RuntimeError(f"No CUDA graph, because {why_not}.")


def build(generate, experts, **keywords):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(CONFIG), dtype=torch.bfloat16, experts_implementation=experts
        ).eval()
        prompt = torch.randint(CONFIG.vocab_size, (1, PROMPT))
    model.generation_config.eos_token_id = None  # random weights must not end the answer
    keywords |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": NEW, "do_sample": False}

    def milliseconds():
        """The median gap between tokens. `milliseconds.whole` is then the seconds of the entire call."""
        arrivals, start = Arrivals(), time.perf_counter()
        generate(model, prompt, streamer=arrivals, **keywords)
        milliseconds.whole = time.perf_counter() - start
        return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(arrivals[1:]))

    milliseconds()  # compiles, and builds attention's plan for every length that will be timed
    return milliseconds


# transformers 5.17 decodes with batched_mm on a GPU even when asked for grouped_mm.
CONTENDERS = {
    "stock-eager": partial(build, stock, "batched_mm"),
    "stock-eager-grouped": partial(build, stock, "grouped_mm"),
    "stock-compiled": partial(build, stock, "batched_mm", cache_implementation="static"),
    "tilework-graph": partial(build, ours, "tilework"),
    "tilework-compiled": partial(build, ours, "tilework", compile=True),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CONTENDERS:
        timer = CONTENDERS[name]()
        step = statistics.median(timer() for _ in range(3))
        print(f"{name}: {step:.2f} ms a step; {timer.whole:.2f} s for all {NEW} tokens", flush=True)
