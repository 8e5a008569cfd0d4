"""The layer's backward pass, against autograd in float64."""

import gc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import oracles
import tilework as tw
from moe.layers import random_experts, random_tokens
from support import LAYOUTS, assert_gradients_match, assert_rows_close, gradients
from tilework.moe.backward import products as backward_products
from tilework.moe.backward.rules import BACKWARD
from tilework.pointwise import Program, trace
from tilework.runtime.gpu import INTERPRETED, named_gpu
from tilework.runtime.plan import Plan

NAMES = ("gate_up", "down", "gate_up_bias", "down_bias")


def tensors_of(experts):
    return [getattr(experts, name) for name in NAMES if getattr(experts, name) is not None]


def rebuilt(experts, tensors, kind=tw.Experts):
    layout = {"activation": experts.activation, "gated": experts.gated, "interleaved": experts.interleaved}
    return kind(**dict(zip(NAMES, tensors, strict=False)), **layout)


def exact_layer(x, experts, tensors, weights, ids):
    out = oracles.moe(x, rebuilt(experts, tensors, SimpleNamespace), weights, ids, experts.activation)
    return out + 0 * x  # even with no route, it depends on something


def check_given_routes(experts, x, weights, ids, **keywords):
    assert_gradients_match(
        lambda x, weights, *tensors: tw.fused_moe(x, rebuilt(experts, tensors), weights, ids, **keywords),
        lambda x, weights, *tensors: exact_layer(x, experts, tensors, weights, ids),
        [x, weights, *tensors_of(experts)],
        x.dtype,
    )


def awkward_routes(tokens, count, k, device):
    """Expert 1 is idle, expert 0 is crowded, and some ids are skipped or repeated."""
    ids = torch.randint(2, count, (tokens, k), device=device)
    ids[:, 0] = 0
    ids[1::5, 1], ids[2::7, 0], ids[3::4] = -1, count, ids[3::4, -1:].clone()
    return torch.rand(tokens, k, device=device), ids


@pytest.mark.parametrize("tokens", [1, 150])
def test_every_gradient_with_idle_experts_and_skipped_and_repeated_ids(device, dtype, tokens):
    experts = random_experts(5, 72, 40, dtype, device, biases=True)
    check_given_routes(experts, random_tokens(tokens, experts)[0], *awkward_routes(tokens, 5, 3, device))


def clamped(gate, up):
    gate = gate.clamp(max=1)
    return (up.clamp(-1, 1) + 1) * gate * torch.sigmoid(1.702 * gate)


@pytest.mark.parametrize(
    "keywords",
    [
        {"interleaved": True, "activation": clamped, "layout": LAYOUTS["transposed"], "biases": True},
        {"gated": False, "activation": lambda x: F.relu(x).square(), "layout": LAYOUTS["column_slice"]},
        {"activation": lambda gate, up: F.gelu(gate.detach()) * up, "layout": LAYOUTS["alternate_columns"]},
    ],
    ids=["gpt-oss", "ungated", "detached"],
)
def test_layouts_and_activations(device, keywords):
    experts = random_experts(4, 33, 270, torch.float32, device, **keywords)
    x, (weights, ids) = random_tokens(12, experts)[0], awkward_routes(12, 4, 2, device)
    check_given_routes(experts, keywords["layout"](x), keywords["layout"](weights), ids.int())


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_logits_masks_and_shared_experts(device, batch_invariant):
    experts = random_experts(3, 32, 24, torch.float32, device, biases=True)
    shared = random_experts(2, 32, 16, torch.float32, device, biases=True, gated=False, activation=F.gelu)
    x, logits = torch.randn(2, 5, 32, device=device), torch.randn(2, 5, 5, device=device)
    mask, places = torch.tensor([[1, 0, 1, 1, 0], [0, -1, 1, 2, -1]], device=device)

    def ours(x, logits, *tensors):
        options = {
            "shared": rebuilt(shared, tensors[4:]),
            "expert_mask": mask,
            "batch_invariant": batch_invariant,
        }
        return tw.moe_layer(
            x, logits, rebuilt(experts, tensors[:4]), 2, renormalize=True, scale=2.5, **options
        )

    def exact(x, logits, *tensors):
        rows, (best, ids) = x.flatten(0, 1), logits.flatten(0, 1).topk(2)
        out = exact_layer(rows, experts, tensors[:4], 2.5 * best.softmax(-1), places[ids])
        everyone = torch.arange(2, device=device).expand(10, 2)
        return (out + exact_layer(rows, shared, tensors[4:], torch.ones_like(best), everyone)).view(x.shape)

    assert_gradients_match(ours, exact, [x, logits, *tensors_of(experts), *tensors_of(shared)], torch.float32)


@pytest.mark.parametrize(("tokens", "k", "intermediate"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_nothing_to_sum(device, tokens, k, intermediate):
    experts = random_experts(3, 16, intermediate, torch.float32, device, biases=True)
    weights, ids = torch.rand(tokens, k, device=device), torch.randint(3, (tokens, k), device=device)
    check_given_routes(experts, random_tokens(tokens, experts)[0], weights, ids)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate", "dtype", "keywords"),
    [
        (3000, 2048, 768, torch.bfloat16, {}),
        (700, 1000, 1096, torch.bfloat16, {}),
        (3000, 1004, 1024, torch.bfloat16, {}),
        (600, 256, 8200, torch.bfloat16, {}),  # so long a K that x's gradient leaves the Hopper pipeline
        (3000, 1024, 840, torch.float16, {"interleaved": True, "layout": LAYOUTS["transposed"]}),
    ],
)
def test_sizes_that_take_the_large_tiles(tokens, hidden, intermediate, dtype, keywords):
    experts = random_experts(16, hidden, intermediate, dtype, "cuda", biases=True, **keywords)
    check_given_routes(experts, random_tokens(tokens, experts)[0], *awkward_routes(tokens, 16, 4, "cuda"))


@pytest.mark.parametrize("keywords", [{"biases": True}, {"interleaved": True}, {"gated": False}])
def test_wide_experts_make_their_activations_in_slabs(device, monkeypatch, keywords):
    tokens, hidden, width, slab = (3000, 1024, 4360, 2048) if device.type == "cuda" else (20, 16, 40, 16)
    monkeypatch.setattr(backward_products, "MOST_ACTIVATION_BYTES", 0)
    monkeypatch.setattr(backward_products, "SLAB_COLUMNS", slab)
    BACKWARD.forget_plans()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    experts = random_experts(4, hidden, width, dtype, device, **keywords)
    x, logits = random_tokens(tokens, experts)
    check_given_routes(experts, x, *awkward_routes(tokens, 4, 2, device))
    upstream, expected = gradients(layer_of(experts), [x, logits, *tensors_of(experts)])
    experts.down.requires_grad_()
    plan = backward_plan(layer_of(experts)(x, logits, *tensors_of(experts)), upstream)
    BACKWARD.forget_plans()
    assert torch.equal(experts.down.grad, expected[3])
    assert [each.name for each in plan.launches].count("activations") == 3


def test_a_small_routing_weight_keeps_a_scaled_float16_gradient_finite(device):
    ones = torch.ones(1, 4, 4, dtype=torch.float16, device=device)
    experts = tw.Experts(ones[:, :1] / 4, ones[..., :1], gated=False, activation=torch.relu)
    routes = torch.full((1, 1), 2**-7, device=device), torch.zeros(1, 1, dtype=torch.int32, device=device)
    _, (found,) = gradients(lambda x: tw.fused_moe(x, experts, *routes), [ones[0, :1]], 2**15 * ones[0, :1])
    assert found.tolist() == [[256] * 4]


def layer_of(experts, k=2):
    return lambda x, logits, *tensors: tw.moe_layer(x, logits, rebuilt(experts, tensors), k, renormalize=True)


@pytest.mark.no_interpreter
def test_twenty_passes_give_the_same_bits_and_the_output_is_inferences(device):
    experts = random_experts(
        16, *((2048, 768) if device.type == "cuda" else (64, 32)), torch.bfloat16, device, biases=True
    )
    tensors = [*random_tokens(3000 if device.type == "cuda" else 100, experts), *tensors_of(experts)]
    upstream, first = gradients(layer_of(experts, 4), tensors)
    for _ in range(19):
        assert all(map(torch.equal, gradients(layer_of(experts, 4), tensors, upstream)[1], first))
    inference = layer_of(experts, 4)(*tensors)
    assert torch.equal(layer_of(experts, 4)(tensors[0].requires_grad_(), *tensors[1:]), inference)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tilework":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def backward_plan(out, upstream, gpu="h100"):
    with Operators() as seen:
        out.backward(upstream)
    ((_, arguments),) = seen.calls
    return BACKWARD.plan(named_gpu(gpu), (), *arguments)


@pytest.mark.parametrize(
    ("place", "products"),
    [
        (0, ["dgrad of down", "dgrad of gate_up"]),
        (1, ["dgrad of down"]),
        (2, ["dgrad of down", "wgrad of gate_up"]),
        (3, ["activations", "wgrad of down"]),
        (4, ["dgrad of down", "wgrad of gate_up_bias"]),
        (5, ["wgrad of down_bias"]),
    ],
)
def test_only_the_gradient_asked_for_is_computed(device, place, products):
    experts = random_experts(4, 16, 8, torch.float32, device, biases=True)
    tensors = [*random_tokens(9, experts), *tensors_of(experts)]
    upstream, expected = gradients(layer_of(experts), tensors)
    tensors[place].requires_grad_()
    plan = backward_plan(layer_of(experts)(*tensors), upstream)
    assert torch.equal(tensors[place].grad, expected[place])
    assert [each.name for each in plan.launches if "grad" in each.name or "activ" in each.name] == products


def test_a_nan_reaches_only_its_own_experts(device):
    tokens, hidden = (3000, 1024) if device.type == "cuda" else (30, 16)
    experts = random_experts(8, hidden, hidden // 2, torch.float16, device)
    x, logits = random_tokens(tokens, experts)
    x[0], logits[0, 3] = torch.nan, 99
    _, (_, _, *found) = gradients(layer_of(experts, 1), [x, logits, *tensors_of(experts)])
    assert [each.isnan().flatten(1).any(1).nonzero().tolist() for each in found] == [[[3]], [[3]]]


@pytest.mark.skipif(INTERPRETED, reason="compiles")
@pytest.mark.parametrize(("gpu", "interleaved"), [("h100", False), ("mi300x", True)])
def test_compiles_and_copies_no_rows(gpu, interleaved):
    experts = random_experts(128, 2048, 768, torch.bfloat16, "meta", interleaved=interleaved)
    tensors = [each.requires_grad_() for each in (*random_tokens(8192, experts), *tensors_of(experts))]
    plan = backward_plan(layer_of(experts, 8)(*tensors), torch.empty_like(tensors[0]), gpu)
    assert all(kernel.metadata.shared <= plan.gpu.shared_bytes for kernel in plan.compile())
    assert plan.workspace_bytes < 1.1 * 8192 * 8 * 768 * 2  # the activations


@pytest.mark.skipif(INTERPRETED, reason="compiles")
def test_compiles_with_rows_that_cp_async_cannot_gather():
    experts = random_experts(16, 1004, 1024, torch.bfloat16, "meta")
    x, logits = random_tokens(3000, experts)
    experts.down.requires_grad_()
    plan = backward_plan(tw.moe_layer(x, logits, experts, 4), x)
    assert all(kernel.metadata.shared <= plan.gpu.shared_bytes for kernel in plan.compile())


def test_token_counts_share_a_plan(device, monkeypatch):
    experts = random_experts(4, 16, 8, torch.float32, device, biases=True)
    plans, run = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, *rest: plans.append(plan) or run(plan, *rest))
    for tokens in (19, 21):
        check_given_routes(experts, random_tokens(tokens, experts)[0], *awkward_routes(tokens, 4, 3, device))
    assert len({id(each.launches) for each in plans if each.operator == "moe_backward"}) == bool(plans)


def test_a_derivative_is_traced_once(monkeypatch):
    """transformers' activations arrive as a Program, and each call asks for the derivative."""
    experts = random_experts(4, 16, 8, torch.float32, "cpu")
    experts.activation = Program.parse(trace(clamped, (torch.float32,) * 2))
    first = experts.traced_derivative()
    monkeypatch.setattr(Program, "__call__", None)
    assert experts.traced_derivative() == first


def test_little_is_kept_and_nothing_for_inference():
    experts = random_experts(4, 64, 8, torch.float32, "cpu")
    x, logits = random_tokens(10, experts)
    own, saved = {each.data_ptr() for each in (x, logits, *tensors_of(experts))}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        tw.moe_layer(x, logits, experts, 3)
        with torch.no_grad(), Operators() as seen:
            tw.moe_layer(x.requires_grad_(), logits, experts, 3)
        ((operator, arguments),) = seen.calls
        with torch.no_grad():
            assert not saved and len(operator(*arguments)) == 1
        tw.moe_layer(x, logits, experts, 3)
    assert [list(each.shape) for each in saved if each.data_ptr() not in own] == [[30, 16], [10, 3], [10, 3]]


def test_a_step_leaves_no_tensor_to_the_garbage_collector():
    experts = random_experts(4, 16, 8, torch.float32, "cpu", biases=True)
    tensors = [*random_tokens(9, experts), *tensors_of(experts)]

    def model(x, logits, gate_up, *rest):
        x = tw.grouped_gemm(x, gate_up, torch.tensor([2, 4, 4, 9]), epilogue=torch.tanh)
        return tw.multi_reduce(layer_of(experts)(x, logits, gate_up, *rest), ["norm"], 1)[0]

    gradients(model, tensors)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gradients(model, tensors)
        gc.collect()
        assert not [each.shape for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.no_interpreter
@pytest.mark.parametrize("wrapper", ["reentrant", "checkpoint", "compile"])
def test_checkpointing_and_compiling_give_the_same_gradients(device, wrapper):
    slope = {"reentrant": 0.11, "checkpoint": 0.12, "compile": 0.13}[wrapper]  # so that it is traced inside
    experts = random_experts(4, 32, 16, torch.float32, device, biases=True, gated=False)
    experts.activation = lambda x: F.leaky_relu(x, slope)
    router = torch.randn(32, 4, device=device)

    def two_layers(x):
        for _ in range(2):
            x = x + tw.moe_layer(x, x @ router, experts, 2)
        return x

    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    wrapped = {
        "reentrant": lambda x: checkpoint(two_layers, x, use_reentrant=True),
        "checkpoint": lambda x: checkpoint(two_layers, x, use_reentrant=False),
        "compile": torch.compile(two_layers, fullgraph=True, dynamic=True, backend=backend),
    }[wrapper]
    for tokens in (7, 90):
        x, found = random_tokens(tokens, experts)[0], []
        leaves = [each.requires_grad_() for each in (x, router, *tensors_of(experts))]
        for function in (wrapped, two_layers):
            function(x).square().sum().backward()
            found.append([each.grad for each in leaves])
            for each in leaves:
                each.grad = None
        for actual, expected in zip(*found, strict=True):
            assert_rows_close(actual.flatten(), expected.flatten())


@pytest.mark.no_interpreter
def test_autocast_multiplies_in_its_dtype_and_trains_float32_weights(device):
    experts = random_experts(4, 64, 32, torch.float32, device)
    x, (weights, ids) = random_tokens(40, experts)[0], awkward_routes(40, 4, 2, device)

    def ours(x, *tensors):
        with torch.autocast(device.type, torch.bfloat16):
            out = tw.fused_moe(x, rebuilt(experts, tensors), weights, ids)
        assert out.dtype == torch.bfloat16
        return out

    def exact(x, *tensors):
        return exact_layer(x, experts, tensors, weights, ids)

    assert_gradients_match(ours, exact, [x, *tensors_of(experts)], torch.bfloat16)
    assert_rows_close(ours(x, *tensors_of(experts)), exact(x, *tensors_of(experts)))


@pytest.mark.no_interpreter
def test_opcheck(device):
    experts = random_experts(4, 16, 8, torch.float32, device, biases=True)
    x, logits = (each.requires_grad_() for each in random_tokens(6, experts))
    b = torch.randn(2, 16, 8, device=device, requires_grad=True)
    with Operators() as seen:
        tw.moe_layer(x, logits, experts, 2)
        tw.fused_moe(x, experts, *tw.route(logits, 2, score="sigmoid"))
        tw.gemm(x, b[0], epilogue=torch.tanh)
        tw.grouped_gemm(x, b, torch.tensor([2, 6], device=device))
        tw.multi_reduce(x, ["std", "max"], 1)
    assert len(seen.calls) == 6
    for operator, arguments in seen.calls:
        leaves = [
            each.detach().requires_grad_(each.is_floating_point()) if isinstance(each, torch.Tensor) else each
            for each in arguments
        ]
        torch.library.opcheck(operator, tuple(leaves))


@pytest.mark.parametrize("compiled", [False, True])
def test_quantised_experts_raise_in_backward_for_what_has_no_gradient(compiled):
    plain = random_experts(4, 16, 16, torch.float32, "cpu", gated=False)
    x, logits = random_tokens(3, plain)
    torch.compiler.reset()
    layer = torch.compile(tw.moe_layer, fullgraph=True, backend="aot_eager") if compiled else tw.moe_layer
    scaled, odd = plain.quantize(), plain.quantize()
    scaled.down_scale.requires_grad_()
    odd.activation = torch.lgamma
    for experts, shared, subject in [
        (scaled, None, r"experts\.down_scale"),
        (odd, None, ".*an activation without a derivative"),
        (plain, odd, ".*an activation without a derivative"),
    ]:
        out = layer(x.requires_grad_(), logits, experts, 2, shared=shared)
        with pytest.raises(NotImplementedError, match=f"no backward pass for {subject}"):
            out.sum().backward()


def test_second_derivatives_and_untraceable_ones_raise():
    experts = random_experts(4, 16, 16, torch.float32, "cpu", gated=False)
    x, logits = random_tokens(3, experts)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(tw.moe_layer(x.requires_grad_(), logits, experts, 2).sum(), x, create_graph=True)
    experts.activation = torch.lgamma
    with pytest.raises(ValueError, match=r"the derivative of activation.*digamma"):
        tw.moe_layer(x, logits, experts, 2)
    with torch.no_grad():
        assert tw.moe_layer(x, logits, experts, 2).shape == x.shape
