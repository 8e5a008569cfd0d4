"""How the layer behaves inside PyTorch: graphs, compilation, memory, gradients and refusals."""

import random
from dataclasses import replace

import pytest
import torch

import oracles
import tilework as tw
from moe.layers import random_experts, random_tokens
from support import assert_rows_close, no_synchronisation
from tilework.runtime.compiler import compiled_kernel_count


def both_ways(x, logits, experts):
    routed = tw.moe_layer(x, logits, experts, 2, renormalize=True)
    return routed, tw.fused_moe(x, experts, *tw.topk_softmax(logits, 2, renormalize=True))


def assert_layer(outputs, x, logits, experts):
    expected = oracles.moe(x, experts, *oracles.route(logits, 2, renormalize=True))
    for out in outputs:
        assert_rows_close(out, expected)


@pytest.mark.no_interpreter
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_whole_and_once(device):
    experts = random_experts(8, 48, 32, torch.float32, device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(both_ways, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 64, 300):
        x, logits = random_tokens(tokens, experts)
        assert_layer(compiled(x, logits, experts), x, logits, experts)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_a_graph_replays_on_new_routes_after_a_larger_call(tokens):
    experts = random_experts(8, 256, 128, torch.bfloat16, "cuda")
    x, logits = random_tokens(tokens, experts)
    both_ways(x, logits, experts)
    with no_synchronisation():
        both_ways(x, logits, experts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = both_ways(x, logits, experts)
    both_ways(*random_tokens(5000, experts), experts)
    x.normal_(), logits.normal_()
    graph.replay()
    assert_layer(outputs, x, logits, experts)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "count"), [(1, 8), (1000, 8), (32768, 256)])
def test_memory_is_two_intermediates_the_output_and_small_tables(tokens, count):
    hidden, intermediate, k = 1024, 512, 8
    experts = random_experts(
        count, hidden, intermediate, torch.bfloat16, "cuda", layout=lambda t: t.mT.contiguous().mT
    )
    x, logits = random_tokens(tokens, experts)
    promised = tw.explain(tw.moe_layer, x, logits, experts, k).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = tw.moe_layer(x, logits, experts, k)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= promised + out.nbytes
    assert promised <= tokens * k * (2 * (hidden + intermediate) + 32) + 1024


def test_new_token_counts_reuse_a_few_kernels():
    experts = random_experts(64, 512, 256, torch.bfloat16, "meta")

    def compile_for(counts):
        for tokens in counts:
            tw.explain(tw.moe_layer, *random_tokens(tokens, experts), experts, 8, gpu="h100").compile()
        return compiled_kernel_count()

    pick = random.Random(0)
    before = compiled_kernel_count()
    warmed = compile_for(round(8192 ** (step / 199)) for step in range(200))
    assert warmed - before <= 32
    assert compile_for(pick.randint(1, 8192) for _ in range(200)) == warmed


def test_experts_hold_the_callers_own_tensors():
    gate_up, down = torch.nn.Parameter(torch.randn(2, 8, 6)), torch.randn(2, 4, 6, requires_grad=True).mT
    experts = tw.Experts(gate_up, down)
    assert [each is gate_up for each in experts.parameters()] == [True]
    assert experts.down is down and set(experts.state_dict()) == {"gate_up", "down"}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"gate_up": torch.zeros(2, 4, 6)},
            ValueError,
            r"gate_up has shape \[2, 4, 6\]; it must be \[2, 8, 6\]",
        ),
        ({"down": torch.zeros(2, 6, 4).half()}, TypeError, "down is float16; use float32"),
        ({"down": torch.zeros(6, 4)}, ValueError, r"must be \[experts, hidden, intermediate\]"),
        ({"down_bias": torch.zeros(2, 4)}, ValueError, "down_bias has shape"),
        ({"activation": "silu"}, TypeError, "pass a function"),
        ({"activation": lambda gate, up: gate.cumsum(-1) * up}, ValueError, "cumsum"),
        ({"gate_up": torch.zeros(2, 4, 6), "gated": False, "interleaved": True}, ValueError, "no gate"),
    ],
)
def test_bad_experts(arguments, error, message):
    with pytest.raises(error, match=message):
        tw.Experts(**{"gate_up": torch.zeros(2, 8, 6), "down": torch.zeros(2, 6, 4), **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.zeros(3, 5)}, ValueError, r"x has shape \[3, 5\]; it must be \[tokens, 6\]"),
        ({"x": torch.zeros(3, 6).half()}, TypeError, "x is float16; use float32"),
        ({"ids": torch.zeros(3, 2)}, TypeError, "ids is float32; use int32 or int64"),
        ({"ids": torch.zeros(4, 2).int()}, ValueError, "ids has shape"),
        ({"weights": torch.zeros(3, 1)}, ValueError, "weights has shape"),
        ({"weights": torch.zeros(3, 2, device="meta")}, ValueError, "weights is on meta and x on cpu"),
        ({"experts": None}, TypeError, "pass an Experts"),
    ],
)
def test_bad_calls(arguments, error, message):
    experts = tw.Experts(torch.zeros(2, 8, 6), torch.zeros(2, 6, 4))
    good = {"x": torch.zeros(3, 6), "weights": torch.zeros(3, 2), "ids": torch.zeros(3, 2).int()}
    with pytest.raises(error, match=message):
        tw.fused_moe(**{"experts": experts, **good, **arguments})


@pytest.mark.gpu
def test_a_refused_call_does_not_spoil_the_next():
    experts = random_experts(8, 512, 512, torch.bfloat16, "cuda")
    x, logits = random_tokens(2000, experts)
    with pytest.raises(ValueError, match="logits is on cpu and x on cuda"):
        tw.moe_layer(x, logits.cpu(), experts, 2)
    policy = tw.explain(tw.moe_layer, x, logits, experts, 2).policy
    with pytest.raises(ValueError, match="shared memory"):
        tw.moe_layer(x, logits, experts, 2, policy=replace(policy, down=replace(policy.down, stages=16)))
    assert_layer(both_ways(x, logits, experts), x, logits, experts)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current():
    experts = random_experts(8, 64, 64, torch.bfloat16, "cuda:1")
    x, logits = random_tokens(20, experts)
    assert_layer(both_ways(x, logits, experts), x, logits, experts)
    assert torch.cuda.current_device() == 0
