"""Adapters, and gradients through quantised experts, against autograd on merged float64 weights."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import oracles
import tilework as tw
from formats.weights import FORMATS, meaning, random_weight
from moe.layers import eight_bit, random_experts, random_tokens
from moe.test_training import awkward_routes, backward_plan, clamped
from support import INTERPRETED, assert_gradients_match, assert_rows_close, dirty_memory, gradients
from tilework.moe.backward import frozen
from tilework.moe.backward.rules import BACKWARD

NAMES = ("gate_up", "down")
E, HIDDEN, INTERMEDIATE = 4, 96, 32


def packed_experts(format, dtype, device, **keywords):
    plain = random_experts(E, HIDDEN, INTERMEDIATE, dtype, device, biases=True, **keywords)
    if format == "float":
        return plain
    weights = [
        random_weight(format, *each.shape, group_size=32, device=device)
        for each in (plain.gate_up, plain.down)
    ]
    return tw.Experts(*weights, gate_up_bias=plain.gate_up_bias, down_bias=plain.down_bias, **keywords)


def random_factors(experts, ranks, dtype=torch.float32):
    """a and b for each projection that has a rank."""
    factors = []
    for name, rank in zip(NAMES, ranks, strict=True):
        (count, outputs, inputs), device = getattr(experts, name).shape, experts.down.device
        shapes = [(count, rank, inputs), (count, outputs, rank)] if rank else []
        factors += [(torch.randn(shape, device=device) / shape[2] ** 0.5).to(dtype) for shape in shapes]
    return factors


def adapted(experts, ranks, factors, scale=0.75):
    experts, factors = copy.copy(experts), iter(factors)
    experts._modules = dict(experts._modules)
    for name, rank in zip(NAMES, ranks, strict=True):
        setattr(experts, f"{name}_lora", tw.LowRank(next(factors), next(factors), scale) if rank else None)
    return experts


def dense(experts, name):
    """The projection's weights for the original inputs, in float64."""
    weight, scale, smooth = (getattr(experts, name + part) for part in ("", "_scale", "_smooth"))
    if scale is not None:
        by_expert = zip(weight.double(), scale.reshape(*scale.shape[:2], -1), strict=True)
        weight = torch.stack([oracles.dequantized(*pair) for pair in by_expert])
    weight = meaning(weight) * (1 if smooth is None else smooth.unsqueeze(-2))
    if name == "gate_up" and experts.gate_up_order is not None:
        weight = torch.zeros_like(weight).scatter(2, experts.gate_up_order[:, None].expand_as(weight), weight)
    return weight


def exact(x, experts, ranks, factors, weights, ids, scale=0.75):
    merged, factors = {name: dense(experts, name) for name in NAMES}, iter(factors)
    for name, rank in zip(NAMES, ranks, strict=True):
        if rank:
            a, b = next(factors), next(factors)
            merged[name] = merged[name] + scale * b.double() @ a.double()
    same = {name: getattr(experts, name) for name in ("gate_up_bias", "down_bias", "gated", "interleaved")}
    return oracles.moe(x, SimpleNamespace(**merged, **same), weights, ids, experts.activation) + 0 * x


def check(experts, ranks, dtype, tokens=20):
    x, _ = random_tokens(tokens, experts, dtype)
    (weights, ids), factors = awkward_routes(tokens, E, 3, x.device), random_factors(experts, ranks)
    with dirty_memory():
        out = tw.fused_moe(x, adapted(experts, ranks, factors), weights, ids)
    assert_rows_close(out, exact(x, experts, ranks, factors, weights, ids))
    assert_gradients_match(
        lambda x, weights, *factors: tw.fused_moe(x, adapted(experts, ranks, factors), weights, ids),
        lambda x, weights, *factors: exact(x, experts, ranks, factors, weights, ids),
        [x, weights, *factors],
        dtype,
    )


@pytest.mark.parametrize("format", ["float", *FORMATS])
def test_adapters_over_every_format(device, format):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    check(packed_experts(format, dtype, device), (16, 16), dtype)


@pytest.mark.parametrize(
    ("format", "ranks", "tokens", "keywords"),
    [
        ("float", (1, 0), 1, {}),
        ("float", (0, 3), 1, {"gated": False}),
        ("int4", (0, 0), 40, {"interleaved": True}),
        ("float", (40, 5), 70, {"interleaved": True, "activation": clamped}),
    ],
)
def test_any_rank_on_either_projection(device, format, ranks, tokens, keywords):
    check(packed_experts(format, torch.float32, device, **keywords), ranks, torch.float32, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "tokens", "ranks"),
    [(None, 6000, (16, 72)), (None, 6000, (3, 2)), ("int4", 9000, (16, 16)), ("int4", 220, (16, 16))],
)
def test_large_batches(scheme, tokens, ranks, monkeypatch):
    monkeypatch.setattr(frozen, "SLICE_BYTES", 2**20)  # two of gate_up
    BACKWARD.forget_plans()
    experts = random_experts(E, 512, 256, torch.bfloat16, "cuda", biases=True)
    check(experts.quantize(scheme) if scheme else experts, ranks, torch.bfloat16, tokens)


def test_factors_in_pefts_layout_are_not_kept_twice(device):
    experts, ranks = packed_experts("float", torch.float16, device), (3, 0)
    x, logits = random_tokens(20, experts)
    a, b = (each.requires_grad_() for each in random_factors(experts, ranks))
    by_expert_last = b.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    own, saved = {each.data_ptr() for each in (x, logits, a, by_expert_last, *experts.buffers())}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        out = tw.moe_layer(x, logits, adapted(experts, ranks, [a, by_expert_last]), 2)
    assert [list(each.shape) for each in saved if each.data_ptr() not in own] == [[40, 64], [20, 2], [20, 2]]
    expected = exact(x, experts, ranks, [a, b], *oracles.route(logits, 2))
    assert_rows_close(out, expected)
    for found, wanted in zip(
        *(torch.autograd.grad(each.sum(), [a, b]) for each in (out, expected)), strict=True
    ):
        assert_rows_close(found.flatten(1), wanted.flatten(1), torch.float16)


@pytest.mark.parametrize(("count", "ranks"), [(1, (2, 2)), (4, (1, 5)), (19, (16, 3))])
def test_gradients_lie_as_pefts_factors_do(device, count, ranks):
    experts = random_experts(count, HIDDEN, INTERMEDIATE, torch.float16, device)
    x, logits = random_tokens(20, experts)
    dense = random_factors(experts, ranks)
    pefts = [each.permute(1, 2, 0).contiguous().permute(2, 0, 1) for each in dense]
    pefts[::2] = dense[::2]

    def layer(*factors):
        return tw.moe_layer(x, logits, adapted(experts, ranks, factors), 1)

    upstream, expected = gradients(layer, dense)
    for found, wanted, factor in zip(gradients(layer, pefts, upstream)[1], expected, pefts, strict=True):
        assert torch.equal(found, wanted) and wanted.any()
        assert found.squeeze().stride() == factor.squeeze().stride()


@pytest.mark.parametrize(("rank", "updates"), [(16, 0), (3, 2)])
def test_on_hopper_an_update_of_whole_vectors_stays_out_of_memory(rank, updates):
    experts = random_experts(128, 2048, 768, torch.bfloat16, "meta")
    experts = adapted(experts, (rank, rank), random_factors(experts, (rank, rank)))
    x, logits = random_tokens(8192, experts)
    forward = tw.explain(tw.moe_layer, x, logits, experts, 8, gpu="h100")
    backward = backward_plan(tw.moe_layer(x.requires_grad_(), logits, experts, 8), x.detach())
    assert sum(each.name.startswith("b of") for each in forward.launches) == updates
    assert sum(each.name.startswith("dgrad of a") for each in backward.launches) == updates


def test_an_adapter_takes_the_inputs_in_their_original_order(device):
    plain = packed_experts("int4", torch.float32, device)
    order = torch.rand(E, HIDDEN, device=device).argsort()
    check(tw.Experts(plain.gate_up, plain.down, gate_up_order=order), (2, 2), torch.float32)


@pytest.mark.parametrize(("scales", "smooth"), [("channel", "shared"), ("block", "expert")])
def test_with_quantised_inputs_the_gradients_are_the_dequantised_models(device, scales, smooth):
    experts, ranks = eight_bit(E, 160, 144, torch.int8, device, scales, smooth), (4, 4)
    x, _ = random_tokens(40, experts, torch.float32)
    (weights, ids), factors = awkward_routes(40, E, 3, device), random_factors(experts, ranks)
    upstream, found = gradients(
        lambda x, weights, *factors: tw.fused_moe(x, adapted(experts, ranks, factors), weights, ids),
        [x, weights, *factors],
    )
    _, expected = gradients(
        lambda x, weights, *factors: exact(x, experts, ranks, factors, weights, ids),
        [each.double() for each in (x, weights, *factors)],
        upstream,
    )
    # The forward pass rounds its inputs to int8, by about 1%. Smoothing that was left out would cost 30%.
    assert all(
        (ours - theirs).norm() < 0.02 * theirs.norm() for ours, theirs in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("format", "group_size"),
    [*((each, 64) for each in FORMATS), ("int8", None), ("int4", 21), ("int4 with zeros", 200), ("fp8", 48)],
)
def test_dgrad_in_several_slices(device, monkeypatch, format, group_size):
    shapes = (E, 40, 224), (E, 224, 40)
    weights = [random_weight(format, *each, group_size=group_size, device=device) for each in shapes]
    experts, ranks = tw.Experts(*weights, gated=False, activation=torch.tanh), (1, 0)
    monkeypatch.setattr(frozen, "SLICE_BYTES", 2 * 40 * 224 * 4)
    BACKWARD.forget_plans()
    check(experts, ranks, torch.float32)
    x, logits = random_tokens(4, experts, torch.float32)
    plan = backward_plan(tw.moe_layer(x.requires_grad_(), logits, experts, 2), x.detach())
    assert [each.name for each in plan.launches].count("expand") == 4
    assert plan.workspace_bytes < 1.2 * frozen.SLICE_BYTES


def test_shared_experts_logits_and_a_mask(device):
    experts, ranks = packed_experts("int4", torch.float32, device), (2, 3)
    shared = random_experts(2, HIDDEN, 32, torch.float32, device).quantize("nvfp4")
    x, logits = torch.randn(20, HIDDEN, device=device), torch.randn(20, E + 1, device=device)
    mask, everyone = torch.arange(E + 1, device=device) > 0, torch.arange(2, device=device).expand(20, 2)

    def ours(x, logits, *factors):
        own, common = adapted(experts, ranks, factors[:4]), adapted(shared, ranks, factors[4:])
        return tw.moe_layer(x, logits, own, 2, shared=common, expert_mask=mask)

    def theirs(x, logits, *factors):
        weights, ids = logits.softmax(1).topk(2)
        routed = exact(x, experts, ranks, factors[:4], weights, ids - 1)
        return routed + exact(x, shared, ranks, factors[4:], torch.ones_like(weights), everyone)

    tensors = [x, logits, *random_factors(experts, ranks), *random_factors(shared, ranks)]
    assert_rows_close(ours(*tensors), theirs(*(each.double() for each in tensors)))
    assert_gradients_match(ours, theirs, tensors, torch.float32)


def test_a_tiny_update_shows_and_decoding_sees_each_step(device):
    experts = packed_experts("int4", torch.float32, device)
    a, b = map(torch.nn.Parameter, random_factors(experts, (0, 2)))
    x, logits = random_tokens(1, experts, torch.float32)
    plain = tw.moe_layer(x, logits, experts, 2)
    experts.down_lora = tw.LowRank(a, b, 1e-3)  # far under a step of int4
    optimizer, changes = torch.optim.SGD(experts.parameters(), 30), []
    for _ in range(2):
        out = tw.moe_layer(x, logits, experts, 2)
        expected = exact(x, experts, (0, 2), (a, b), *oracles.route(logits, 2), 1e-3) - plain
        assert (out - plain - expected).norm() < 0.01 * expected.norm()
        changes.append(expected.detach())
        out.sum().backward()
        optimizer.step()
    assert (changes[1] - changes[0]).norm() > 0.1 * changes[0].norm()
    idle = sorted(set(range(E)) - set(logits.topk(2).indices.flatten().tolist()))
    assert not a.grad[idle].any() and not b.grad[idle].any()


@pytest.mark.no_interpreter
@pytest.mark.parametrize("mode", ["compiled", "checkpointed", "autocast"])
def test_other_ways_to_train(device, mode):
    experts, ranks = packed_experts("int4", torch.float32, device), (2, 2)
    factors = list(map(torch.nn.Parameter, random_factors(experts, ranks)))
    experts, (x, logits) = adapted(experts, ranks, factors), random_tokens(20, experts, torch.bfloat16)

    def layer(x):
        return tw.moe_layer(x, logits, experts, 2)

    torch.compiler.reset()
    other = {
        "compiled": torch.compile(layer, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda x: checkpoint(layer, x, use_reentrant=False),
        "autocast": torch.autocast(device.type, torch.bfloat16)(lambda x: layer(x.float())),
    }[mode]
    found = [
        torch.autograd.grad(each(x.requires_grad_()).float().square().sum(), [x, *factors])
        for each in (layer, other)
    ]
    assert all(torch.equal(*pair) and pair[0].any() for pair in zip(*found, strict=True))


@pytest.mark.no_interpreter
def test_adapted_experts_are_batch_invariant(device):
    experts = random_experts(E, 256, 128, torch.bfloat16, device)
    experts = adapted(experts, (8, 8), random_factors(experts, (8, 8)))
    x, logits = random_tokens(3000 if device.type == "cuda" else 20, experts)
    whole = tw.moe_layer(x, logits, experts, 2, batch_invariant=True)
    for count in (1, 17):
        assert torch.equal(
            tw.moe_layer(x[:count], logits[:count], experts, 2, batch_invariant=True), whole[:count]
        )


def test_adapters_follow_their_experts():
    plain = random_experts(E, HIDDEN, INTERMEDIATE, torch.float32, "cpu")
    lora = tw.LowRank(*map(torch.nn.Parameter, random_factors(plain, (2, 0))), scale=2)
    experts = tw.Experts(plain.gate_up, plain.down, gate_up_lora=lora).quantize("int4")
    assert [name for name, _ in experts.named_parameters()] == ["gate_up_lora.a", "gate_up_lora.b"]
    arguments = random_tokens(4, plain)
    expected = exact(arguments[0], experts, (2, 0), (lora.a, lora.b), *oracles.route(arguments[1], 2), 2)
    for each in (experts, copy.deepcopy(experts), pickle.loads(pickle.dumps(experts))):
        assert_rows_close(tw.moe_layer(*arguments, each, 2), expected)
    experts.gate_up_lora = None
    assert torch.equal(
        tw.moe_layer(*arguments, experts, 2), tw.moe_layer(*arguments, plain.quantize("int4"), 2)
    )


def test_what_does_not_fit_is_named():
    plain = random_experts(E, HIDDEN, INTERMEDIATE, torch.float32, "cpu")
    a, b = random_factors(plain, (0, 2))
    for make, message in [
        (lambda: tw.LowRank(a, b.mT), r"b has shape \[4, 2, 96\]"),
        (lambda: tw.LowRank(a[:, :0], b[..., :0]), "The rank of a is 0"),
        (lambda: tw.LowRank(a.int(), b), "a is int32"),
        (lambda: tw.LowRank(a, b, float("nan")), "scale is nan"),
        (
            lambda: tw.Experts(plain.gate_up, plain.down, gate_up_lora=tw.LowRank(a, b)),
            r"gate_up_lora.a has shape",
        ),
        (lambda: tw.Experts(plain.gate_up, plain.down, down_lora=(a, b)), "down_lora is of type tuple"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            make()


@pytest.mark.skipif(INTERPRETED, reason="compiles")
@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
def test_compiles(gpu):
    experts = random_experts(64, 1024, 512, torch.bfloat16, "meta").quantize("int4")
    experts = adapted(experts, (16, 16), random_factors(experts, (16, 16)))
    x, logits = random_tokens(1024, experts, torch.bfloat16)
    for plan in (
        tw.explain(tw.moe_layer, x, logits, experts, 8, gpu=gpu),
        backward_plan(tw.moe_layer(x.requires_grad_(), logits, experts, 8), x.detach(), gpu),
    ):
        assert all(kernel.metadata.shared <= plan.gpu.shared_bytes for kernel in plan.compile())
