"""The promises that every operator makes, and hard inputs that no operator's own tests reach."""

import os
import random
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import oracles
import tilework as tw
from support import LAYOUTS, assert_rows_close, dirty_memory, no_synchronisation
from tilework.runtime import operator as runtime
from tilework.runtime.compiler import kernel_key
from tilework.runtime.gpu import KNOWN_GPUS, Gpu, gpu_of

EXPERTS, K, HIDDEN, INTERMEDIATE, BLOCK = 4, 2, 60, 32, 4


class Case(NamedTuple):
    call: Callable
    arguments: str  # names in `tensors`
    exact: Callable


def tensors(tokens, device):
    def floats(*shape):
        return torch.randn(shape).half() / 4

    made = {
        "x": floats(tokens, HIDDEN),
        "logits": torch.randn(tokens, EXPERTS),
        "bias": torch.rand(EXPERTS),
        "ids": torch.randint(EXPERTS, (tokens, K), dtype=torch.int32),
        "weights": torch.rand(tokens, K),
        "smooth": torch.rand(HIDDEN) + 0.1,
        "smooths": torch.rand(EXPERTS, HIDDEN) + 0.1,
        "b": floats(HIDDEN, INTERMEDIATE),
        "stack": floats(EXPERTS, HIDDEN, INTERMEDIATE),
        "offsets": torch.randint(tokens + 1, (EXPERTS,), dtype=torch.int32).sort().values,
        "gate_up": floats(EXPERTS, 2 * INTERMEDIATE, HIDDEN),
        "down": floats(EXPERTS, HIDDEN, INTERMEDIATE),
    }
    return {name: tensor.to(device) for name, tensor in made.items()}


def exact_sort(ids, weights):
    entries, shares, labels, counts = oracles.packed_sort(ids, weights, EXPERTS, BLOCK)
    return (
        torch.tensor(entries).int(),
        torch.tensor(shares),
        *(torch.tensor(e).int() for e in (labels, counts)),
    )


def exact_quant(x, smooth):
    codes, scales = oracles.smoothquant(x, smooth)
    return codes.to(torch.int8), scales[:, 0]


def exact_moe_quant(x, smooth, ids):
    slots = [exact_quant(x, smooth[slot]) for slot in ids.T]
    return [torch.stack(each) for each in zip(*slots, strict=True)]


def exact_groups(a, b, offsets):
    groups = (torch.arange(len(a), device=a.device)[:, None] >= offsets).sum(1)
    b = torch.cat([b, torch.zeros_like(b[:1])])  # for the spare rows
    return [(a.double()[:, None] @ b.double()[groups])[:, 0].half()]


def exact_route(logits, **rule):
    weights, ids = oracles.route(logits, K, **rule)
    return weights.float(), ids


def exact_layer(x, weights, ids, *stacks):
    return [oracles.moe(x, tw.Experts(*stacks), weights, ids).half()]


CASES = {
    "topk_softmax": Case(lambda logits: tw.topk_softmax(logits, K), "logits", exact_route),
    "route": Case(
        lambda logits, bias: tw.route(logits, K, score="sigmoid", bias=bias),
        "logits bias",
        lambda logits, bias: exact_route(logits, score="sigmoid", bias=bias),
    ),
    "moe_sorting": Case(lambda *routes: tw.moe_sorting(*routes, EXPERTS, BLOCK), "ids weights", exact_sort),
    "smoothquant": Case(tw.smoothquant, "x smooth", exact_quant),
    "moe_smoothquant": Case(tw.moe_smoothquant, "x smooths ids", exact_moe_quant),
    "gemm": Case(tw.gemm, "x b", lambda a, b: [(a.double() @ b.double()).half()]),
    "grouped_gemm": Case(tw.grouped_gemm, "x stack offsets", exact_groups),
    "multi_reduce": Case(
        lambda x: tw.multi_reduce(x, ["sumsq", "max"], 1),
        "x",
        lambda x: [oracles.reduce(x, name, [1]).float() for name in ("sumsq", "max")],
    ),
    "moe_layer": Case(
        lambda x, logits, *stacks: tw.moe_layer(x, logits, tw.Experts(*stacks), K),
        "x logits gate_up down",
        lambda x, logits, *stacks: exact_layer(x, *oracles.route(logits, K), *stacks),
    ),
    "fused_moe": Case(
        lambda x, weights, ids, *stacks: tw.fused_moe(x, tw.Experts(*stacks), weights, ids),
        "x weights ids gate_up down",
        exact_layer,
    ),
}


def operators(*names):
    return pytest.mark.parametrize("case", [pytest.param(CASES[name], id=name) for name in names or CASES])


def arguments_of(case, tokens, device):
    made = tensors(tokens, device)
    return [made[name] for name in case.arguments.split()]


def written(results):
    """A call's results as a list, without the tails that a sort leaves unwritten."""
    if isinstance(results, tw.SortedRoutes):
        entries, shares, labels, counts = results
        length = int(counts[0])
        return [entries[:length], shares[:length], labels[: length // BLOCK], counts]
    return [results] if isinstance(results, torch.Tensor) else list(results)


def assert_exact(case, results, arguments):
    for actual, expected in zip(written(results), case.exact(*arguments), strict=True):
        assert (actual.device, actual.dtype) == (arguments[0].device, expected.dtype)
        if actual.is_floating_point():
            assert_rows_close(actual, expected)
        else:
            assert torch.equal(actual.cpu(), expected.cpu())


def check(case, arguments):
    with dirty_memory():
        results = case.call(*arguments)
    assert_exact(case, results, arguments)


@operators("route", "moe_sorting", "smoothquant", "moe_smoothquant", "grouped_gemm")
@pytest.mark.parametrize("layout", ["transposed", "column_slice", "alternate_rows"])
def test_every_argument_may_be_a_view(device, case, layout):
    def view(tensor):
        return LAYOUTS[layout](tensor) if tensor.ndim > 1 else LAYOUTS["alternate_columns"](tensor[None])[0]

    check(case, [view(each) for each in arguments_of(case, 5, device)])


@operators()
def test_no_tokens_and_then_some(device, case):
    for tokens in (0, 5):
        check(case, arguments_of(case, tokens, device))


@pytest.mark.gpu
@operators("topk_softmax", "route", "moe_smoothquant", "gemm")
def test_a_warmed_call_reads_nothing_back_and_a_graph_replays(case):
    arguments = arguments_of(case, 5, "cuda")
    case.call(*arguments)
    with no_synchronisation():
        case.call(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = case.call(*arguments)
    for old, new in zip(arguments, arguments_of(case, 5, "cuda"), strict=True):
        old.copy_(new)
    graph.replay()
    assert_exact(case, results, arguments)


@pytest.mark.no_interpreter
@operators("topk_softmax", "route", "grouped_gemm")
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_whole_and_once(device, case):
    torch.compiler.reset()
    compiled = torch.compile(case.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 64, 300):
        arguments = arguments_of(case, tokens, device)
        assert all(map(torch.equal, written(compiled(*arguments)), written(case.call(*arguments))))


@operators("topk_softmax", "route", "moe_sorting", "smoothquant", "moe_smoothquant", "gemm", "grouped_gemm")
def test_new_token_counts_reuse_a_few_kernels(case):
    few = arguments_of(case, 1, "meta")

    def kernels_for(counts):
        keys = set()
        for tokens in counts:
            arguments = [each.new_empty(tokens, each.shape[1]) if len(each) == 1 else each for each in few]
            plan = tw.explain(case.call, *arguments, gpu="h100")
            keys |= {kernel_key(launch, plan.gpu) for launch in plan.launches}
        return keys

    warmed = kernels_for(round(8192 ** (step / 199)) for step in range(200))
    assert 1 <= len(warmed) <= 12
    assert not kernels_for(random.Random(0).sample(range(1, 8193), 200)) - warmed


@pytest.mark.no_twin
@operators()
def test_an_unknown_gpu_with_little_shared_memory(device, case, monkeypatch):
    """The card at hand stands in for it. A kernel that needs more shared memory than it has is refused."""
    unknown = gpu_of(device)._replace(name="unheard-of", processors=3)
    unknown = unknown._replace(shared_bytes=min(unknown.shared_bytes, 99 * 1024))
    monkeypatch.setattr(runtime, "gpu_of", lambda device: unknown)
    check(case, arguments_of(case, 5, device))


@operators()
@pytest.mark.parametrize("arch", ["sm_120", "gfx1201"])
def test_an_unknown_architecture_gets_a_plan(case, arch, monkeypatch):
    monkeypatch.setitem(KNOWN_GPUS, "unheard-of", Gpu("unheard-of", arch, 48, 64 * 1024))
    assert tw.explain(case.call, *arguments_of(case, 300, "meta"), gpu="unheard-of").launches


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@operators()
def test_tensors_on_a_gpu_that_is_not_current(case):
    with torch.cuda.device(0):
        check(case, arguments_of(case, 5, "cuda:1"))
        assert torch.cuda.current_device() == 0


@operators(*(name for name, case in CASES.items() if " " in case.arguments))
def test_an_argument_on_another_device_is_refused(device, case):
    arguments = arguments_of(case, 5, device)
    for place, each in enumerate(arguments):
        stray = each.to("cpu" if each.is_cuda else "meta")
        with pytest.raises(ValueError, match="one device"):
            case.call(*arguments[:place], stray, *arguments[place + 1 :])
    check(case, arguments)


def test_an_output_on_another_device_is_refused(device):
    made, elsewhere = tensors(5, device), "cpu" if device.type == "cuda" else "meta"
    near, stray = torch.full((5,), 7.0, device=device), torch.zeros(5, device=elsewhere)
    with pytest.raises(ValueError, match="one device"):
        tw.multi_reduce(made["x"], ["sumsq", "max"], 1, out=(near, stray))
    assert (near == 7).all()

    near, stray = torch.full((5, K), 7.0, device=device), made["ids"].to(elsewhere)
    with pytest.raises(ValueError, match="one device"):
        tw.topk_softmax(made["logits"], K, out=(near, stray))
    assert (near == 7).all()


@pytest.mark.no_interpreter
def test_without_nvcc_a_first_call_compiles_only_its_own_kernel(device, tmp_path):
    nvcc, called = tmp_path / "nvcc", tmp_path / "called"
    nvcc.write_text(f"#!/bin/sh\ntouch '{called}'\nexit 127\n")
    nvcc.chmod(0o755)
    environment = {
        name: value for name, value in os.environ.items() if name not in ("CUDA_HOME", "CUDA_PATH")
    }
    environment["PATH"] = f"{tmp_path}{os.pathsep}{environment['PATH']}"
    program = (
        "import torch, tilework; from tilework.runtime.compiler import compiled_kernel_count as count; "
        f"print(count()); tilework.topk_softmax(torch.randn(5, 4, device='{device}'), 2); print(count())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert result.stdout.split() == ["0", "1" if device.type == "cuda" else "0"], result.stderr
    assert not called.exists()


def test_a_zero_row_for_each_expert(device, code_dtype):
    x, smooth = torch.randn(3, 13, device=device), torch.rand(EXPERTS, 13, device=device) + 0.1
    x[1] = 0
    ids = torch.tensor([[0, 3], [1, 2], [3, 1]], device=device)
    with dirty_memory():
        codes, scales = tw.moe_smoothquant(x, smooth, ids, dtype=code_dtype)
    assert not codes[:, 1].float().any() and scales[:, 1].tolist() == [1, 1]
    for slot in range(K):
        assert torch.equal(scales[slot], oracles.smoothquant(x, smooth[ids[:, slot]], code_dtype)[1][:, 0])


@pytest.mark.no_interpreter
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_a_token_keeps_its_bits_among_others_a_thousand_times_larger(device, scheme):
    made = tensors(4096, device)
    experts = tw.Experts(made["gate_up"].bfloat16(), made["down"].bfloat16())
    experts = experts.quantize(scheme) if scheme else experts
    x, logits = made["x"].bfloat16(), made["logits"]
    x[1:] *= 1000
    alone, *among = (
        tw.moe_layer(x[:tokens], logits[:tokens], experts, K, batch_invariant=True)[0]
        for tokens in (1, 8, 4096)
    )
    assert alone.isfinite().all() and alone.any()
    assert all(torch.equal(alone, each) for each in among)
