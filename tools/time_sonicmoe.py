"""Time both passes at 8192 tokens in bf16 beside SonicMoE 0.1.2, with gradients for x, logits and weights.

Usage: python tools/time_sonicmoe.py. SonicMoE's own tuner takes minutes a shape, so each of its six GEMMs
gets the best of nine tiles here.
"""

import functools
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import torch
import triton
from time_steps import times_in_turns

from tilework.bench.layer.cases import Weights, interleaved, parse_shape
from tilework.bench.layer.contenders import build_tilework
from tilework.bench.layer.training import training_case
from tilework.bench.timing import peak_bytes

MODELS, TOKENS, DEVICE = ("qwen3", "olmoe", "dsv3", "mixtral"), 8192, torch.device("cuda")
TILES = [  # rows, columns, ping-pong, and the cluster's height and width
    *((128, columns, True, 2, 1) for columns in (192, 128)),
    *((128, 256, False, *cluster) for cluster in ((2, 1), (1, 1), (1, 2))),
    *((256, columns, False, 2, 1) for columns in (128, 192)),
    (192, 128, True, 2, 1),
    (128, 192, True, 1, 2),
]


def milliseconds_of_two(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(0.03)
    torch.cuda._sleep(6_000_000)  # until the host is ahead
    start.record()
    work(), work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end)


def steer(tiles):
    """Give each of its GEMMs the best of `tiles`."""
    from quack import gemm_interface
    from quack.autotuner import AutotuneConfig
    from quack.gemm_config import GemmConfig
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel

    configs = [GemmConfig(m, n, pingpong, False, cluster_m=h, cluster_n=w) for m, n, pingpong, h, w in tiles]
    chosen = {}  # None stands for its default

    def best(gemm, a, b, *arguments, config, **keywords):
        def run(config):
            return gemm(a, b, *arguments, config=config, **keywords)

        def cost(config):
            try:
                run(config)
            except Exception as error:
                print(f"Left out {config}: {error!r:.100}")
                return math.inf
            return milliseconds_of_two(functools.partial(run, config))

        gathers = keywords.get("A_idx") is not None
        key = gemm, a.shape, a.stride(), b.shape, b.stride(), gathers
        if key not in chosen:
            costs = {each: cost(each) for each in configs}
            chosen[key] = min(costs, key=costs.get) if min(costs.values()) < math.inf else None
        return run(chosen[key])

    for name in ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned"):
        tuner = getattr(gemm_interface, name)
        tuner.configs, tuner.fn = [AutotuneConfig(config=configs[0])], functools.partial(best, tuner.fn)
    sums = (2048, 1, 8), (1024, 1, 4), (2048, 2, 8), (1024, 2, 4), (1024, 8, 8), (2048, 4, 8)
    token_gather_sum_kernel.configs = [
        triton.Config({"BLOCK_H": width, "BLOCK_K": routes}, warps, 4) for width, routes, warps in sums
    ][: len(tiles)]


def build_sonicmoe(shape, weights):
    """`weights.gate_up` is interleaved."""
    from sonicmoe import functional

    def layer(x, logits):
        # It multiplies by the router itself, which we are not charged for.
        functional.F = SimpleNamespace(linear=lambda *_: logits)
        first, second = weights.gate_up.permute(1, 2, 0), weights.down.permute(1, 2, 0)
        return functional.moe_TC_softmax_topk_layer(x, logits.mT, first, None, second, None, shape.k, 0)[0]

    return layer


def checked_steps(shape, tokens):
    case = training_case(shape, tokens, DEVICE)
    weights = Weights(interleaved(case.weights.gate_up.detach()).requires_grad_(), case.weights.down)
    ours = functools.partial(case.both_passes, build_tilework(shape, case.weights))
    theirs = functools.partial(case._replace(weights=weights).both_passes, build_sonicmoe(shape, weights))
    found = list(theirs())
    found[2] = found[2].unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)
    errors = case.check.error_of(ours()), case.check.error_of(found)
    assert all(error < case.check.tolerance for error in errors), errors
    return {"Tilework": ours, "SonicMoE": theirs}


def compile_tile(tile):
    steer([tile])
    checked_steps(parse_shape("8x2x2048x512"), 512)


def compare(model):
    steps = checked_steps(parse_shape(model), TOKENS)
    for name, times in times_in_turns(steps).items():
        print(f"{model}, {name}: {times}, peak {peak_bytes(steps[name]) / 2**20:.0f} MiB")


if __name__ == "__main__":
    with ProcessPoolExecutor(len(TILES), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        list(pool.map(compile_tile, TILES))  # they fill its cache on disk
    steer(TILES)
    for model in MODELS:
        compare(model)
