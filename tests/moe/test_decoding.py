"""One token, which skips the sort, and `batch_invariant`."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import oracles
import tilework as tw
from moe.layers import assert_close_in_eight_bits, eight_bit, random_experts, random_tokens
from support import INTERPRETED, assert_rows_close, dirty_memory
from tilework.moe import one_token


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_one_token_with_skipped_and_repeated_ids(device, index_dtype):
    experts = random_experts(5, 272, 144, torch.float16, device, biases=True)
    x, _ = random_tokens(1, experts)
    far = 2**32 + 1 if index_dtype == torch.int64 else 2**31 - 1
    ids = torch.tensor([[4, -1, 2, 5, 4, far, 0]], dtype=index_dtype, device=device)
    weights = torch.rand(1, 7, device=device)
    expected = oracles.moe(x, experts, weights, ids)
    for given in (ids, ids.repeat_interleave(2, 1)[:, ::2]):
        with dirty_memory():
            assert_rows_close(tw.fused_moe(x, experts, weights, given), expected)


@pytest.mark.parametrize("scales", ["channel", "block"])
def test_one_token_in_eight_bits(device, code_dtype, scales):
    experts = eight_bit(5, 272, 144, code_dtype, device, scales, smooth="shared")
    rows, logits = random_tokens(5, experts, torch.float16)
    with dirty_memory():
        out = torch.cat(
            [tw.moe_layer(x[None], each[None], experts, 3) for x, each in zip(rows, logits, strict=True)]
        )
    assert_close_in_eight_bits(out, oracles.moe(rows, experts, *oracles.route(logits, 3)), code_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("scales", ["channel", "block"])
def test_one_token_with_a_long_k_and_few_columns(code_dtype, scales):
    experts = eight_bit(5, 8448, 128, code_dtype, "cuda", scales)
    rows, logits = random_tokens(5, experts, torch.float16)
    out = torch.stack([tw.moe_layer(x, each, experts, 3) for x, each in zip(rows, logits, strict=True)])
    assert_close_in_eight_bits(out, oracles.moe(rows, experts, *oracles.route(logits, 3)), code_dtype)


@pytest.mark.parametrize("smooth", [None, "shared", "expert"])
@pytest.mark.parametrize("keywords", [{"biases": True, "interleaved": True}, {"gated": False}])
def test_a_cpu_decodes_int8_as_it_runs_a_batch(dtype, smooth, keywords):
    experts = eight_bit(5, 72, 40, torch.int8, "cpu", "column", smooth, **keywords)
    x, logits = random_tokens(6, experts, dtype)
    x[1], x[2, 3], x[3, 0] = 0, torch.nan, torch.inf
    alone = torch.stack([tw.moe_layer(row, each, experts, 3) for row, each in zip(x, logits, strict=True)])
    torch.testing.assert_close(alone, tw.moe_layer(x, logits, experts, 3), equal_nan=True)
    assert alone.isnan().all(1).tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize("smooth", [None, "shared", "expert"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(1040, 48), (64, 37), (37, 64)])
def test_a_cpu_with_only_avx2_decodes_int8_through_bf16_sums(monkeypatch, smooth, hidden, intermediate):
    experts = eight_bit(5, hidden, intermediate, torch.int8, "cpu", "column", smooth, biases=True)
    x, logits = random_tokens(9, experts, torch.bfloat16)
    x[0, 3], x[1, 0], x[2] = torch.nan, torch.inf, 0

    def decode(only_avx2, x):
        monkeypatch.setattr(one_token, "_HAS_ONLY_AVX2", only_avx2)
        return torch.stack([tw.moe_layer(row, each, experts, 3) for row, each in zip(x, logits, strict=True)])

    out = decode(True, x)
    assert out[:2].isnan().all() and not torch.equal(out[2:], decode(False, x)[2:])
    assert_close_in_eight_bits(
        out[2:], oracles.moe(x[2:], experts, *oracles.route(logits[2:], 3)), torch.int8
    )
    assert torch.equal(decode(True, x.float())[2:], decode(False, x.float())[2:])


@pytest.mark.no_twin
@pytest.mark.parametrize("scheme", [None, "int8", "int8-weights", "fp8", "fp8-block"])
@pytest.mark.parametrize("k", [1, 6, 16])
def test_the_second_product_sums_the_routes_as_a_launch_of_its_own_does(device, scheme, k):
    if INTERPRETED and "fp8" in str(scheme):
        pytest.skip("Triton's interpreter rounds to fp8 wrongly")
    experts, shared = (random_experts(count, 44, 400, torch.float16, device, biases=True) for count in (5, 2))
    experts = experts.quantize(scheme) if scheme else experts
    ids = torch.tensor([[3, -1, 0, 5, 3, 1, *[2, 4] * 5][:k]], device=device)
    arguments = random_tokens(1, shared)[0], experts, torch.rand(1, k, device=device), ids
    plan = tw.explain(tw.fused_moe, *arguments, shared=shared)
    assert plan.launches[-1].name == "down and sum"
    with dirty_memory():
        out = tw.fused_moe(*arguments, shared=shared)
    apart = tw.fused_moe(*arguments, shared=shared, policy=replace(plan.policy, sums_in_down=False))
    assert_rows_close(out, apart.double())


@pytest.mark.gpu
@pytest.mark.parametrize("k", [1, 6])
def test_prefetching_changes_no_bit(hopper, k):
    """Experts so small that a prefetch of the usual length would run past the last."""
    experts = random_experts(8, 256, 128, torch.bfloat16, "cuda")
    x, logits = random_tokens(1, experts)
    logits[0, -1] = 9
    plan = tw.explain(tw.moe_layer, x, logits, experts, k)
    policies = [replace(plan.policy, read_ahead=each) for each in (0, 3 * 2**20)]
    with dirty_memory():
        assert torch.equal(*(tw.moe_layer(x, logits, experts, k, policy=each) for each in policies))


def test_a_product_that_sums_the_routes_quantises_its_inputs_after_any_first_product():
    experts = random_experts(8, 256, 128, torch.bfloat16, "meta").quantize("fp8-block")
    arguments = *random_tokens(1, experts, torch.bfloat16), experts, 2
    usual = tw.explain(tw.moe_layer, *arguments, gpu="h100").policy
    could_quantize = tw.GemmPolicy("hopper", "cshuffle", 128, 256, 128, 8, 4)
    policy = replace(usual, gate_up=could_quantize, down=replace(usual.down, tile_m=128), read_ahead=0)
    assert tw.explain(tw.moe_layer, *arguments, gpu="h100", policy=policy).launches[-1].arguments["QUANTIZES"]


def test_one_token_takes_two_launches_and_more_must_be_sorted():
    experts = random_experts(8, 256, 128, torch.bfloat16, "meta")
    x, logits = random_tokens(2, experts)
    weights, ids = tw.topk_softmax(logits, 2)
    plan = tw.explain(tw.fused_moe, x[:1], experts, weights[:1], ids[:1], gpu="h100")
    assert [launch.name for launch in plan.launches] == ["gate and up", "down and sum"]
    with pytest.raises(ValueError, match="needs its routes sorted"):
        tw.explain(tw.fused_moe, x, experts, weights, ids, policy=plan.policy, gpu="h100")
    ahead = replace(plan.policy, read_ahead=2**20)
    with pytest.raises(ValueError, match="read_ahead, which a100 lacks"):
        tw.explain(tw.fused_moe, x[:1], experts, weights[:1], ids[:1], policy=ahead, gpu="a100")


@pytest.mark.gpu
def test_a_chain_of_overlapping_calls_never_reads_early():
    """Each call's input is the last one's output, and its workspace the same memory."""
    experts = eight_bit(16, 1024, 512, torch.int8, "cuda")
    for tokens in (1, 16, 300):
        start, logits = random_tokens(tokens, experts, torch.bfloat16)

        def chain(pause, x=start, logits=logits):
            for step in range(24):
                x = x + tw.moe_layer(x, logits.roll(step, 1), experts, 4) / 8
                x = tw.moe_layer(tw.moe_layer(x, logits, experts, 4), logits, experts, 4) / 64 + x / 2
                pause()
            return x

        expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = chain(lambda: None)
        for _ in range(5):
            graph.replay()
            assert out.isfinite().all() and torch.equal(out, expected)


@pytest.mark.parametrize("scheme", [None, "int8", "fp8", "fp8-block"])
@pytest.mark.no_interpreter
def test_batch_invariance(device, scheme):
    sizes = (16, 2048, 256) if device.type == "cuda" else (16, 272, 144)
    experts, shared = (random_experts(count, *sizes[1:], torch.bfloat16, device) for count in (sizes[0], 1))
    if scheme:
        experts, shared = experts.quantize(scheme), shared.quantize(scheme)
    x, logits = random_tokens(9000 if device.type == "cuda" else 70, experts, torch.bfloat16)
    x[1::2] *= 100

    def layer(rows, **keywords):
        return tw.moe_layer(x[rows], logits[rows], experts, 4, renormalize=True, shared=shared, **keywords)

    whole = layer(slice(None), batch_invariant=True)
    assert (whole - layer(slice(None))).float().norm() < 0.02 * whole.float().norm()
    order = torch.randperm(len(x), device=device)
    for count in (1, 2, 17, 200, 2000):
        assert torch.equal(layer(order[:count], batch_invariant=True), whole[order[:count]])
    weights, ids = tw.topk_softmax(logits, 4)
    given = [
        tw.fused_moe(x[:n], experts, weights[:n], ids[:n], batch_invariant=True)[0] for n in (1, 60, len(x))
    ]
    assert torch.equal(given[0], given[1]) and torch.equal(given[0], given[2])


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "int8", "fp8", "fp8-block"])
@pytest.mark.parametrize("sizes", [(16, 2048, 768), (8, 208, 48), (8, 8192, 256)], ids=str)
def test_on_hopper_every_pipeline_gives_a_token_the_same_bits(hopper, scheme, sizes):
    def activation(gate, up):  # with products that a compiler could contract either way
        return gate * up + F.silu(gate) * (up + 1)

    experts = random_experts(*sizes, torch.float16, "cuda", biases=True, activation=activation)
    experts = experts.quantize(scheme) if scheme else experts
    x, logits = random_tokens(4200, experts, torch.float16)
    whole, pipelines, differing = tw.moe_layer(x, logits, experts, 4, batch_invariant=True), set(), {}
    unaligned = F.pad(x, (1, 0))[:, 1:]  # which the Hopper pipeline cannot take
    for rows in (*(x[-count:] for count in (1, 16, 64, 160, 528)), unaligned):
        arguments = rows, logits[-len(rows) :], experts, 4
        out = tw.moe_layer(*arguments, batch_invariant=True)
        differing[len(rows)] = (out != whole[-len(rows) :]).any(1).sum().item()
        pipelines.add(tw.explain(tw.moe_layer, *arguments, batch_invariant=True).policy.down.pipeline)
    assert not any(differing.values()), differing
    assert {"swapped", "tma"} <= pipelines and ("hopper" in pipelines or sizes[1] < 2048)


@pytest.mark.parametrize(("gpu", "scheme"), [("a100", None), ("h100", "int4")])
def test_elsewhere_batch_invariance_keeps_one_set_of_tiles(gpu, scheme):
    experts, shared = (random_experts(count, 4096, 512, torch.bfloat16, "meta") for count in (64, 1))
    experts = experts.quantize(scheme) if scheme else experts
    chosen = set()
    for tokens in (1, 16, 700, 50000):
        arguments = (*random_tokens(tokens, experts, torch.bfloat16), experts, 8)
        policy = tw.explain(tw.moe_layer, *arguments, shared=shared, batch_invariant=True, gpu=gpu).policy
        chosen.add((policy.routing, policy.gate_up, policy.down, policy.shared_gate_up, policy.shared_down))
    assert len(chosen) == 1


def test_ten_times_the_tokens_take_ten_times_the_workspace():
    experts = random_experts(128, 2048, 768, torch.bfloat16, "meta")
    few, many = (
        tw.explain(tw.moe_layer, *random_tokens(tokens, experts), experts, 8, gpu="h100").workspace_bytes
        for tokens in (8192, 81920)
    )
    assert 9.9 * few < many <= 10 * few
