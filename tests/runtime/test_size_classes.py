"""A token count takes the Plan of its size class. That must be the Plan that it would have had alone."""

import functools
import math
import operator
import pickle
from random import Random

import pytest
import torch

import oracles
import tilework as tw
from moe.layers import eight_bit, random_experts, random_tokens
from support import assert_rows_close, dirty_memory
from tilework.compat import vllm
from tilework.runtime import operator as operators
from tilework.runtime.buffer import Buffer
from tilework.runtime.compiler import kernel_key
from tilework.runtime.counts import Count, SizeClass, at, least
from tilework.runtime.explain import stage
from tilework.runtime.gpu import named_gpu
from tilework.runtime.launch import TensorMap

empty = functools.partial(torch.empty, device="meta")
half = functools.partial(empty, dtype=torch.bfloat16)
QWEN = random_experts(128, 2048, 768, torch.bfloat16, "meta")
MIXTRAL = eight_bit(8, 4096, 14336, torch.float8_e4m3fn, "meta", smooth="expert")
SHARED = random_experts(2, 2048, 512, torch.bfloat16, "meta")
QWEN_INT4, NVFP4 = QWEN.quantize("int4"), tw.Weight.from_float(half(1024, 8192), "nvfp4")
CALLS = {
    "layer": lambda n: (tw.moe_layer, half(n, 2048), empty(n, 128), QWEN, 8),
    "fp8 layer": lambda n: (tw.moe_layer, half(n, 4096), empty(n, 8), MIXTRAL, 2),
    "int4 layer": lambda n: (tw.moe_layer, half(n, 2048), empty(n, 128), QWEN_INT4, 8),
    "nvfp4 gemm": lambda n: (tw.gemm, half(n, 8192), NVFP4.mT),
    "shared": lambda n: (
        functools.partial(tw.fused_moe, shared=SHARED),
        *(half(n, 2048), QWEN, empty(n, 4), empty(n, 4, dtype=torch.int32)),
    ),
    "gemm": lambda n: (tw.gemm, half(n, 4096), half(1024, 4096).mT),
    # Among these counts are the other sizes, which must not be taken for the count.
    "square gemm": lambda n: (
        functools.partial(tw.gemm, epilogue=operator.add, operands=[empty(128)]),
        *(half(n, 256), half(256, 128)),
    ),
    "grouped": lambda n: (tw.grouped_gemm, half(n, 512), half(8, 512, 256), empty(8, dtype=torch.int32)),
    "top-k": lambda n: (tw.topk_softmax, empty(n, 64), 4),
    "sort": lambda n: (tw.moe_sorting, empty(n, 4, dtype=torch.int32), empty(n, 4), 64, 32),
    "flat sort": lambda n: (vllm.moe_align_block_size, empty(n, 2, dtype=torch.int32), 16, 256),
    "quant": lambda n: (tw.smoothquant, half(n, 4096), empty(4096)),
    "reduce rows": lambda n: (tw.multi_reduce, half(n, 1024), ["sum", "max"], (1,)),
    "reduce columns": lambda n: (tw.multi_reduce, half(n, 1024), ["mean", "var"], (0,)),
}


@pytest.fixture
def plans_made(monkeypatch):
    """Meta tensors take an H100's path up to their Plan. The list gains an item for each run of a planner."""
    made, plan = [], operators.Plan
    monkeypatch.setattr(operators, "gpu_of", lambda device: named_gpu("h100"))
    monkeypatch.setattr(operators, "Plan", lambda *parts: made.append(1) or plan(*parts))
    for each in operators.OPERATORS.values():
        each.forget_plans()
    return made


def spelled_out(plan):
    """All that reaches the GPU."""

    def number(value):
        if isinstance(value, tuple):
            return tuple(map(number, value))
        if isinstance(value, TensorMap):
            return value.buffer.at(plan._sizes), value.block
        return (
            (value.name, at(value.offset, plan._sizes))
            if isinstance(value, Buffer)
            else at(value, plan._sizes)
        )

    launches = [
        (kernel_key(each, plan.gpu), number(each.blocks), number(tuple(each.arguments.values())))
        for each in plan.launches
    ]
    return plan.policy, launches, plan.workspace_bytes, plan._offsets


@pytest.mark.parametrize("name", CALLS)
def test_a_count_gets_the_plan_that_it_would_have_alone(name, plans_made):
    random = Random(0)
    counts = [round(2 ** random.uniform(1, 15)) for _ in range(25)] + [128, 256]
    counts += [count + step for count in counts[:12] for step in (1, -1, 16)]
    shared = 0
    for count in counts:
        before = len(plans_made)
        by_class, tensors = stage(*CALLS[name](count))
        shared += len(plans_made) == before
        alone = tw.explain(*CALLS[name](count), gpu="h100")
        assert spelled_out(by_class) == spelled_out(alone), count
        function, *arguments = CALLS[name](count)
        assert [each.shape for key, each in tensors.items() if key.startswith("out[")][:1] == [
            torch.utils._pytree.tree_leaves(function(*arguments))[0].shape
        ]
    assert shared >= 10


@pytest.mark.parametrize("name", ["layer", "fp8 layer", "int4 layer", "shared"])
def test_a_server_meets_few_classes(name, plans_made):
    for count in [*range(2, 300), *range(300, 8200, 37)]:
        stage(*CALLS[name](count))
    assert len(plans_made) <= 48


def test_a_pickled_plan_is_that_of_its_own_count(plans_made):
    _, plan = (stage(*CALLS["layer"](count))[0] for count in (3000, 3001))
    assert len(plans_made) == 1
    assert spelled_out(pickle.loads(pickle.dumps(plan))) == spelled_out(plan)


def test_the_counts_of_one_class_each_give_their_own_result(device):
    experts = random_experts(4, 32, 16, torch.float16, device)
    for tokens in (37, 33, 40, 35, 37):
        x, logits = random_tokens(tokens, experts)
        with dirty_memory():
            out = tw.moe_layer(x, logits, experts, 2)
        assert_rows_close(out, oracles.moe(x, experts, *oracles.route(logits, 2)))


def test_a_count_past_a_limit_is_refused_though_its_neighbour_was_planned(plans_made):
    def call(tokens):
        return stage(tw.moe_sorting, empty(tokens, 1, dtype=torch.int32), empty(tokens, 1), 8, 32)

    call(2**24 - 1)
    with pytest.raises(ValueError, match="tokens"):
        call(2**24 + 1)


def test_arithmetic_is_replayed_and_comparisons_split():
    def rule(n):
        return least(math.ceil(3 * n / 7) + (2 * n) ** 0.5, 100 - n % 5) // 2, -n, n > 50

    size_class = SizeClass(60)
    size, negated, _ = rule(size_class.tokens)
    sizes_of = size_class.arithmetic()
    assert isinstance(size, Count)
    for count in range(2, 400):
        sizes = sizes_of(count)
        assert (sizes is None) == (count <= 50)
        if sizes:
            assert (at(size, sizes), at(negated, sizes)) == rule(count)[:2]


@pytest.mark.parametrize("read", [int, hash, lambda n: len(range(n)), lambda n: [0] * n])
def test_reading_the_number_itself_leaves_it_a_class_of_its_own(read):
    size_class = SizeClass(60)
    read(size_class.tokens)
    assert [count for count in range(100) if size_class.arithmetic()(count)] == [60]
