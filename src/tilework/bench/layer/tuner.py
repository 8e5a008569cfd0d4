"""Search for the layer's fastest tiles on one shape."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import tilework as tw
from tilework.bench.layer.cases import Shape, Weights
from tilework.bench.layer.grid import cell_inputs, weight_copies
from tilework.bench.layer.reference import check_against_float64
from tilework.bench.timing import measure
from tilework.bench.trials import compile_on_all_cores, time_launches
from tilework.moe.products import down_product
from tilework.moe.tuning import key_of
from tilework.ops.gemm.backends import BACKENDS
from tilework.runtime.explain import problem_of
from tilework.runtime.plan import Plan

_LEAST_GAIN = 1.01  # under this, the order of two Policies changes from run to run


class Tuned(NamedTuple):
    key: str
    tokens: int
    before: float  # microseconds
    after: float
    policy: tw.MoePolicy


def tune_shape(
    shape: Shape, token_counts: Sequence[int], device: torch.device, dtype: torch.dtype, scheme: str | None
) -> Iterator[Tuned]:
    generator = torch.Generator(device).manual_seed(0)
    copies = weight_copies(shape, max(token_counts), dtype, scheme, generator, most=4)
    with torch.cuda.device(device):
        cells = [cell_inputs(shape, tokens, dtype, copies, generator) for tokens in token_counts]
        calls = [_layer_calls(shape, copies, inputs) for inputs in cells]
        plans = [candidates(arguments[0]) for arguments in calls]
        compile_on_all_cores(plan for each in plans for plan in each)
        for inputs, arguments, each in zip(cells, calls, plans, strict=True):
            yield _tune_cell(arguments, each, copies[inputs[-1][0]])


layer = functools.partial(tw.moe_layer, renormalize=True)


def _layer_calls(shape: Shape, copies: Sequence[Weights], inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    experts = [weights.experts() for weights in copies]
    return [(x, logits, experts[copy], shape.k) for copy, x, logits in inputs]


def candidates(arguments: tuple[Any, ...], gpu: str | None = None) -> list[Plan]:
    """The Plan in use, and then others whose two products have the same tiles, of about the same height."""
    plans = [tw.explain(layer, *arguments, gpu=gpu)]
    current: Any = plans[0].policy
    x, *_, k = arguments
    down, height = down_product(problem_of(layer, *arguments)), current.gate_up.tile_m
    for pipeline, epilogue, rows, columns, k_bytes, *block in (
        each for backend in BACKENDS[::-1] for each in backend.TRIALS
    ):
        if not height // 2 <= rows <= min(2 * height, max(len(x), 16)):
            continue
        is_hoppers = pipeline.startswith("hopper")
        if down.planes > 1:  # as much of K as in 8 bits, decoded into the tall operand's registers
            pipeline, k_bytes = pipeline if is_hoppers else "swapped", 2 * k_bytes
        elif down.decode and not is_hoppers:  # plain Triton decodes slowly into wgmma's registers
            pipeline, k_bytes = ("pointer", k_bytes) if pipeline == "swapped" else (pipeline, k_bytes // 2)
        pipeline = "pointer" if pipeline == "tma" and not plans[0].gpu.has_tma else pipeline
        band = 8 if len(x) * k > down.groups * rows else 1
        overlap = plans[0].gpu.overlaps_launches and (rows <= 32 or current.down.overlap)
        with contextlib.suppress(ValueError):  # it does not suit this shape or this card
            tiles = tw.GemmPolicy(pipeline, epilogue, rows, columns, k_bytes // down.b.dtype.itemsize, *block)
            tiles = replace(tiles, band=band, overlap=overlap)
            policy = replace(current, gate_up=tiles, down=tiles, scatter=tiles.scatters)
            plans.append(tw.explain(layer, *arguments, policy=policy, gpu=gpu))
    return plans


def _best_pairs(calls: list[tuple[Any, ...]], plans: list[Plan]) -> Iterator[tw.MoePolicy]:
    """For each height of tile, the best of each product, which are found apart."""
    by_height: dict[int, list[tuple[Any, dict[str, float]]]] = {}
    for policy in (plan.policy for plan in plans):
        assert isinstance(policy, tw.MoePolicy)
        try:
            times = time_launches(layer, calls, policy).launches
        except ValueError:  # more shared memory than there is
            continue
        by_height.setdefault(policy.gate_up.tile_m, []).append((policy, times))
    for trials in by_height.values():
        first, _ = min(trials, key=lambda trial: trial[1]["gate and up"])
        second, _ = min(trials, key=lambda trial: sum(trial[1].values()) - trial[1]["gate and up"])
        yield replace(second, gate_up=first.gate_up)


def _tune_cell(calls: list[tuple[Any, ...]], plans: list[Plan], last_weights: Weights) -> Tuned:
    """The finalists are timed whole, and their outputs checked."""
    finalists: dict[str, Any] = {each.text: each for each in (plans[0].policy, *_best_pairs(calls, plans))}
    x, logits, _, k = calls[-1]
    contenders = {text: functools.partial(layer, policy=policy) for text, policy in finalists.items()}
    results = measure(
        contenders, calls, check=check_against_float64(x, logits, last_weights, k), device=x.device
    )
    times = {text: result.microseconds for text, result in results.items() if result.microseconds}
    current = plans[0].policy.text
    if current not in times:
        raise ValueError(f"The layer failed at {len(x)} tokens: {results[current].failure}")
    best = min(times, key=lambda text: times[text] * (1 if text == current else _LEAST_GAIN))
    key = key_of(problem_of(layer, *calls[0]))
    return Tuned(key, len(x), times[current], times[best], finalists[best])
