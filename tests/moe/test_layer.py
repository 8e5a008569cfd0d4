"""The layer's results."""

import random

import pytest
import torch
import torch.nn.functional as F

import oracles
import tilework as tw
from moe.layers import assert_close_in_eight_bits, random_experts, random_tokens
from support import LAYOUTS, assert_rows_close, dirty_memory, sizes


def check_layer(experts, tokens, k, activation=oracles.swiglu, policy=None, **rule):
    """Both entry points against the oracle."""
    x, logits = random_tokens(tokens, experts)
    weights, ids = oracles.route(logits, k, **rule)
    expected = oracles.moe(x, experts, weights, ids, activation)
    with dirty_memory():
        routed = tw.moe_layer(x, logits, experts, k, policy=policy, **rule)
        given = tw.fused_moe(x, experts, weights.float(), ids, policy=policy)
    for out in (routed, given):
        assert out.dtype == x.dtype
        assert_rows_close(out, expected)


@pytest.mark.parametrize("tokens", [1, 5, 16, 40, 150, 600])
def test_each_size_class(device, dtype, tokens):
    check_layer(random_experts(6, 96, 80, dtype, device), tokens, 2, renormalize=True)


def clamped_gate(gate, up):
    gate = gate.clamp(max=1.5)
    return (up.clamp(-1.5, 1.5) + 1) * gate * torch.sigmoid(1.702 * gate)


def squared_relu(x):
    return F.relu(x) ** 2


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize(
    ("keywords", "activation"),
    [
        ({"biases": True}, oracles.swiglu),
        ({"interleaved": True, "biases": True, "activation": clamped_gate}, clamped_gate),
        ({"gated": False}, F.silu),
        ({"gated": False, "biases": True, "activation": squared_relu}, squared_relu),
        ({"gated": False, "activation": torch.nn.Identity()}, torch.clone),
        ({"activation": lambda gate, up: F.gelu(gate) * up}, lambda gate, up: F.gelu(gate) * up),
    ],
    ids=["biases", "interleaved", "ungated", "squared_relu", "identity", "geglu"],
)
def test_kinds_of_experts(device, tokens, keywords, activation):
    check_layer(random_experts(4, 72, 136, torch.float16, device, **keywords), tokens, 2, activation)


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout, tokens):
    lay_out = LAYOUTS[layout]
    experts = random_experts(4, 64, 48, torch.float16, device, biases=True, layout=lay_out)
    x, logits = random_tokens(tokens, experts)
    weights, ids = oracles.route(logits, 2)
    expected = oracles.moe(x, experts, weights, ids)
    assert_rows_close(tw.moe_layer(lay_out(x), lay_out(logits), experts, 2), expected)
    assert_rows_close(tw.fused_moe(lay_out(x), experts, lay_out(weights.float()), lay_out(ids)), expected)


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes(device, seed):
    pick = random.Random(seed)
    count = pick.choice([1, 3, 7, 33])
    hidden, intermediate = pick.choice([13, 40, 129]), pick.choice([9, 17, 72, 130])
    experts = random_experts(count, hidden, intermediate, torch.float32, device, biases=seed % 2 == 0)
    check_layer(experts, pick.choice([1, 2, 17, 70]), pick.randint(1, min(count, 5)))


def test_deepseek_routing(device):
    experts = random_experts(16, 32, 32, torch.float32, device)
    rule = {"score": "sigmoid", "renormalize": True, "groups": 4, "keep_groups": 2, "scale": 2.5}
    check_layer(experts, 20, 3, bias=torch.randn(16, device=device) / 4, **rule)


@pytest.mark.no_twin
@pytest.mark.parametrize("sorting", ["recount", "sum_counts", "read_scan"])
@pytest.mark.parametrize(
    ("pipeline", "epilogue", "scatter"),
    [("pointer", "cshuffle", True), ("swapped", "direct", False), ("tma", "cshuffle", False)],
)
def test_other_policies(device, sorting, pipeline, epilogue, scatter):
    product = tw.GemmPolicy(pipeline, epilogue, 64, 128, 32, warps=4, stages=3, band=2)
    routing = tw.RoutingPolicy("warp_per_row", rows=8, warps=4)
    policy = tw.MoePolicy(routing, tw.SortingPolicy(sorting, 24, 4), product, product, scatter)
    check_layer(random_experts(3, 136, 72, torch.float16, device, biases=True), 90, 3, policy=policy)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("epilogue", "scatter", "keywords"),
    [
        ("cshuffle", True, {}),
        ("cshuffle", False, {"interleaved": True, "biases": True}),
        ("direct", True, {"gated": False, "biases": True}),
        ("cshuffle", True, {"layout": LAYOUTS["transposed"]}),
    ],
)
@pytest.mark.parametrize("tile_n", [128, 256])
def test_hopper_pipeline(hopper, tile_n, epilogue, scatter, keywords):
    experts = random_experts(9, 328, 200, torch.bfloat16, "cuda", **keywords)
    product = tw.GemmPolicy("hopper", epilogue, 128, tile_n, 64, warps=8, stages=3, band=2, overlap=True)
    policy = tw.MoePolicy(
        tw.RoutingPolicy("warp_per_row", 8, 4),
        tw.SortingPolicy("sum_counts", 24, 4),
        product,
        product,
        scatter,
    )
    for tokens in (1, 200, 7000):
        check_layer(experts, tokens, 3, oracles.swiglu if experts.gated else F.silu, policy)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_ids_out_of_range_are_skipped(device, index_dtype):
    experts = random_experts(4, 32, 32, torch.float32, device, biases=True)
    x, _ = random_tokens(4, experts)
    far = torch.iinfo(index_dtype).max - 2**31 + 2  # its low 32 bits would be in range
    ids = torch.tensor([[0, -1], [-1, -1], [4, 2], [far, 3]], dtype=index_dtype, device=device)
    weights = torch.rand(4, 2, device=device).masked_fill(ids < 0, torch.nan)
    with dirty_memory():
        out = tw.fused_moe(x, experts, weights, ids)
        nothing = tw.fused_moe(x, experts, weights, torch.full_like(ids, -1))
    assert_rows_close(out, oracles.moe(x, experts, weights, ids))
    assert not out[1].any() and not nothing.any()


def test_a_repeated_id_counts_each_time(device):
    experts = random_experts(4, 32, 32, torch.float32, device)
    x, _ = random_tokens(9, experts)
    weights, ids = torch.rand(9, 6, device=device), torch.full((9, 6), 2, device=device)
    assert_rows_close(tw.fused_moe(x, experts, weights, ids), oracles.moe(x, experts, weights, ids))


@pytest.mark.no_interpreter
@pytest.mark.parametrize("k", [1, 2, 3, 8])
@pytest.mark.parametrize(("count", "tokens"), [(8, 3), (8, 300), (256, 70)])
def test_routes_are_counted_once_however_few_the_slots(device, dtype, k, count, tokens):
    experts = random_experts(count, 16, 16, torch.float32, device)
    x, logits = random_tokens(tokens, experts)
    expected = oracles.moe(x, experts, *oracles.route(logits.to(dtype), k))
    assert_rows_close(tw.moe_layer(x, logits.to(dtype), experts, k), expected)


@pytest.mark.parametrize("count", [1024, 1025, 4096])
def test_many_experts(device, count):
    experts = random_experts(count, 16, 16, torch.float32, device)
    x, logits = random_tokens(3, experts)
    logits[1, -1] = 9
    assert_rows_close(tw.moe_layer(x, logits, experts, 2), oracles.moe(x, experts, *oracles.route(logits, 2)))


def test_a_token_of_nan_harms_no_other(device):
    experts = random_experts(4, 40, 24, torch.float16, device)
    x, logits = random_tokens(9, experts)
    x[0] = torch.nan
    expected = oracles.moe(x, experts, *oracles.route(logits, 2))
    assert_rows_close(tw.moe_layer(x, logits, experts, 2)[1:], expected[1:])


def test_routing_weights_apply_before_narrowing(device):
    """The expert's own output, 2^17, is too large for float16."""
    ones = torch.ones(1, 16, 16, dtype=torch.float16, device=device)
    experts = tw.Experts(ones, 512 * ones, gated=False, activation=torch.relu)
    weights, ids = (
        torch.full((1, 1), 2**-4, device=device),
        torch.zeros(1, 1, dtype=torch.int32, device=device),
    )
    assert tw.fused_moe(ones[0, :1], experts, weights, ids).tolist() == [[2**13] * 16]


@pytest.mark.parametrize("batch", [(), (2, 3), (0,), (3, 0)])
def test_leading_dimensions_and_no_tokens(device, batch):
    experts = random_experts(4, 32, 16, torch.float16, device)
    x, logits = random_tokens(torch.Size(batch).numel(), experts)
    weights, ids = oracles.route(logits, 2)
    expected = oracles.moe(x, experts, weights, ids).view(*batch, 32)
    x, logits, weights, ids = (each.view(*batch, each.shape[1]) for each in (x, logits, weights.half(), ids))
    for out in (tw.moe_layer(x, logits, experts, 2), tw.fused_moe(x, experts, weights, ids)):
        assert out.dtype == torch.float16
        assert_rows_close(out, expected)
    check_layer(experts, 2, 2)


@pytest.mark.parametrize(("k", "intermediate"), [(0, 16), (2, 0)])
def test_empty_sums(device, k, intermediate):
    experts = random_experts(4, 32, intermediate, torch.float32, device, biases=True)
    x, _ = random_tokens(3, experts)
    weights, ids = torch.rand(3, k, device=device), torch.randint(4, (3, k), device=device)
    with dirty_memory():
        out = tw.fused_moe(x, experts, weights, ids)
    assert_rows_close(out, oracles.moe(x, experts, weights, ids))


def test_changed_weights_and_captures_are_seen(device):
    slope = 0.1
    experts = random_experts(2, 16, 16, torch.float32, device, gated=False)
    experts.activation = lambda x: F.leaky_relu(x, slope)
    check_layer(experts, 3, 1, experts.activation)
    slope = 0.7
    experts.gate_up.mul_(2)
    experts.down = torch.randn_like(experts.down)
    check_layer(experts, 3, 1, lambda x: F.leaky_relu(x, 0.7))


@pytest.mark.no_interpreter
def test_identical_calls_give_identical_bits(device):
    experts = random_experts(64, 128, 64, torch.bfloat16, device)
    x, logits = random_tokens(512, experts)
    first = tw.moe_layer(x, logits, experts, 8)
    assert all(torch.equal(tw.moe_layer(x, logits, experts, 8), first) for _ in range(19))


@pytest.mark.no_interpreter
def test_an_untuned_shape(device):
    check_layer(random_experts(72, 256, 352, torch.bfloat16, device), 700, 4)


@pytest.mark.gpu
def test_one_policy_gives_a_token_the_same_bits_among_any_others():
    experts = random_experts(16, 512, 256, torch.bfloat16, "cuda")
    x, logits = random_tokens(4096, experts)
    x[1:] *= 1000
    policy = tw.explain(tw.moe_layer, x, logits, experts, 4).policy
    rows = [tw.moe_layer(x[:count], logits[:count], experts, 4, policy=policy)[0] for count in (1, 8, 4096)]
    assert torch.equal(rows[0], rows[1]) and torch.equal(rows[0], rows[2])


@pytest.mark.gpu
@sizes("fused_moe")
def test_published_sizes(tokens, experts, topk, hidden, intermediate):
    check_layer(random_experts(experts, hidden, intermediate, torch.bfloat16, "cuda"), tokens, topk)


@pytest.mark.gpu
def test_routed_activations_past_2_to_the_31():
    experts = random_experts(16, 2048, 1024, torch.bfloat16, "cuda")
    x, logits = random_tokens(140_000, experts)
    out = tw.moe_layer(x, logits, experts, 8)
    for rows in (slice(64), slice(-64, None)):
        assert_rows_close(out[rows], oracles.moe(x[rows], experts, *oracles.route(logits[rows], 8)))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_persistent_blocks_claim_each_tile_once_in_both_products_and_every_replay(hopper, scheme):
    experts = random_experts(24, 1024, 768, torch.float16, "cuda")
    experts = experts.quantize(scheme) if scheme else experts
    x, logits = random_tokens(3000, experts, torch.float16)
    logits += torch.linspace(-3, 3, 24, device="cuda")  # from idle experts to ones of many tiles
    plan = tw.explain(tw.moe_layer, x, logits, experts, 4)
    assert (
        sum(each.arguments["staging"].claims_tiles for each in plan.launches if "staging" in each.arguments)
        == 2
    )
    with dirty_memory():
        first = tw.moe_layer(x, logits, experts, 4)
    expected = oracles.moe(x, experts, *oracles.route(logits, 4))
    if scheme:
        assert_close_in_eight_bits(first, expected, torch.int8)
    else:
        assert_rows_close(first, expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tw.moe_layer(x, logits, experts, 4)
    for _ in range(20):
        out.zero_()
        graph.replay()
        assert torch.equal(out, first)
