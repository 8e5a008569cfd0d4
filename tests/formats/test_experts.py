"""Weights in the layer."""

import pytest
import torch

import oracles
import tilework as tw
from formats.weights import DTYPES, FORMATS, in_floats, meaning, random_weight
from moe.layers import assert_close_in_eight_bits, eight_bit, random_experts, random_tokens
from support import assert_rows_close, dirty_memory, no_synchronisation
from tilework.formats import SCHEMES
from tilework.moe.tuning import key_of
from tilework.runtime.compiler import compile_launch
from tilework.runtime.explain import problem_of

every_format = pytest.mark.parametrize("format", FORMATS)


def weight_only(format, count, hidden, intermediate, device, group_size=None, **keywords):
    projected = intermediate * (2 if keywords.get("gated", True) else 1)
    gate_up = random_weight(format, count, projected, hidden, group_size=group_size, device=device)
    down = random_weight(format, count, hidden, intermediate, group_size=group_size, device=device)
    return tw.Experts(gate_up, down, **keywords)


def assert_matches(experts, tokens, dtype, k=2, activation=oracles.swiglu, **keywords):
    x, logits = random_tokens(tokens, experts, dtype)
    with dirty_memory():
        out = tw.moe_layer(x, logits, experts, k, **keywords)
    assert_rows_close(out, oracles.moe(x, in_floats(experts), *oracles.route(logits, k), activation))


@every_format
@pytest.mark.parametrize(("tokens", "group_size"), [(1, None), (1, 32), (9, 48), (70, None), (150, 64)])
def test_weight_only(device, dtype, format, tokens, group_size):
    assert_matches(weight_only(format, 3, 80, 56, device, group_size), tokens, dtype)


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize(
    ("tokens", "group_size"), [(1, None), (16, None), (128, 128), (500, None), (3000, None)]
)
def test_at_gpt_oss_sizes(format, tokens, group_size):
    assert_matches(weight_only(format, 16, 2880, 2880, "cuda", group_size), tokens, torch.bfloat16, k=4)


@pytest.mark.parametrize("layout", [{"interleaved": True}, {"gated": False, "activation": torch.relu}])
@pytest.mark.parametrize("format", ["int8", "mxfp4", "bf12"])
def test_biases_and_layouts(device, layout, format):
    biases = {
        "gate_up_bias": torch.randn(3, 40 * (1 + layout.get("gated", True)), device=device),
        "down_bias": torch.randn(3, 48, device=device),
    }
    experts = weight_only(format, 3, 48, 40, device, 32, **biases, **layout)
    assert_matches(experts, 11, torch.float16, activation=layout.get("activation", oracles.swiglu))


@pytest.mark.parametrize("formats", [("int8", "fp8"), ("fp8", None), (None, "int8"), ("mxfp4", "int4")])
def test_the_projections_may_differ(device, formats):
    floats = random_experts(3, 48, 40, torch.float16, device)
    gate_up, down = (
        weight if format is None else tw.Weight.from_float(weight, format, group_size=size)
        for weight, format, size in zip((floats.gate_up, floats.down), formats, (None, 24), strict=True)
    )
    assert_matches(tw.Experts(gate_up, down), 11, torch.float16)


def test_only_one_projection_may_quantise_its_inputs(device):
    first = eight_bit(3, 48, 40, torch.int8, device)
    down = random_weight("fp8", 3, 48, 40, device=device)
    experts = tw.Experts(first.gate_up, down, gate_up_scale=first.gate_up_scale)
    x, logits = random_tokens(11, experts, torch.float16)
    rounded = oracles.dequantized(*oracles.smoothquant(x))
    gate_up = oracles.dequantized(first.gate_up, first.gate_up_scale[..., None])
    expected = oracles.moe(rounded, in_floats(tw.Experts(gate_up.float(), down)), *oracles.route(logits, 2))
    assert_rows_close(tw.moe_layer(x, logits, experts, 2), expected)


@pytest.mark.parametrize("scales", ["channel", "block", "group"])
def test_the_keywords_and_a_weight_are_one_format(device, code_dtype, scales):
    bare = eight_bit(3, 160, 144, code_dtype, device, scales)
    settings = {"inputs": code_dtype, "group_size": None if scales == "channel" else 128}
    format = "int8" if code_dtype == torch.int8 else "fp8"
    gate_up = tw.Weight(format, bare.gate_up, bare.gate_up_scale, **settings)
    experts = tw.Experts(gate_up, tw.Weight(format, bare.down, bare.down_scale, **settings))
    x, logits = random_tokens(11, bare, torch.float16)
    out = tw.moe_layer(x, logits, experts, 2)
    assert torch.equal(out, tw.moe_layer(x, logits, bare, 2))
    assert_close_in_eight_bits(out, oracles.moe(x, bare, *oracles.route(logits, 2)), code_dtype)


@pytest.mark.no_interpreter
def test_int8_may_feed_fp8(device):
    first, second = (eight_bit(3, 48, 40, dtype, device) for dtype in DTYPES.values())
    experts = tw.Experts(
        first.gate_up, second.down, gate_up_scale=first.gate_up_scale, down_scale=second.down_scale
    )
    x, logits = random_tokens(11, experts, torch.float16)
    expected = oracles.moe(x, experts, *oracles.route(logits, 2))
    assert_close_in_eight_bits(tw.moe_layer(x, logits, experts, 2), expected, torch.float8_e4m3fn)


@every_format
def test_a_mask_and_shared_experts(device, format):
    everyone, shared = weight_only(format, 4, 48, 40, device, 32), weight_only(format, 2, 48, 24, device)
    mask = torch.tensor([True, False, True, False], device=device)
    x, logits = random_tokens(11, everyone, torch.float16)
    weights, ids = oracles.route(logits, 2)
    expected = oracles.moe(x, in_floats(everyone), weights * mask[ids], ids)
    both = torch.arange(2, device=device).expand(11, 2)
    expected += oracles.moe(x, in_floats(shared), torch.ones_like(weights), both)
    local = tw.Experts(everyone.gate_up[mask], everyone.down[mask])
    assert_rows_close(tw.moe_layer(x, logits, local, 2, expert_mask=mask, shared=shared), expected)


def test_batch_invariance(device):
    experts = weight_only("int8", 3, 80, 56, device, 32)
    x, logits = random_tokens(40, experts, torch.float16)
    whole = tw.moe_layer(x, logits, experts, 2, batch_invariant=True)
    assert torch.equal(whole[7:8], tw.moe_layer(x[7:8], logits[7:8], experts, 2, batch_invariant=True))


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize("group_size", [None, 24])
def test_the_schemes(device, format, group_size):
    floats = random_experts(3, 64, 40, torch.float16, device, biases=True)
    experts = floats.quantize(f"{format}-weights", group_size=group_size)
    for name in ("gate_up", "down"):
        weight, exact = getattr(experts, name), getattr(floats, name)
        assert (weight.format, weight.inputs, weight.group_size) == (
            format,
            None,
            group_size or exact.shape[2],
        )
        assert (meaning(weight) - exact).norm() < (0.007 if format == "int8" else 0.03) * exact.float().norm()
    assert_matches(experts.bfloat16().half(), 5, torch.float16)
    with pytest.raises(ValueError, match="quantised already"):
        experts.quantize("int8")


def test_a_change_to_the_tensors_reaches_the_next_call(device):
    experts, other = (weight_only("int8", 3, 48, 40, device, 32) for _ in range(2))
    assert_matches(experts, 5, torch.float16)
    experts.down.scale.mul_(3)
    assert_matches(experts, 5, torch.float16)
    experts.load_state_dict(other.state_dict(), assign=True)
    assert experts.down.codes.data_ptr() == other.down.codes.data_ptr()
    assert_matches(experts, 5, torch.float16)
    experts.down = random_weight("fp8", 3, 48, 40, device=device)
    assert_matches(experts, 5, torch.float16)


@pytest.mark.no_interpreter
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "bf12"])
def test_compiled(device, format):
    experts = weight_only(format, 3, 48, 40, device, 32)
    x, logits = random_tokens(5, experts, torch.float16)
    compiled = torch.compile(tw.moe_layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, logits, experts, 2), tw.moe_layer(x, logits, experts, 2))


@pytest.mark.gpu
@every_format
def test_in_a_cuda_graph(format):
    experts = weight_only(format, 8, 256, 128, "cuda")
    x, logits = random_tokens(20, experts, torch.bfloat16)
    tw.moe_layer(x, logits, experts, 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), no_synchronisation():
        out = tw.moe_layer(x, logits, experts, 2)
    x.normal_(), logits.normal_(), graph.replay()
    assert_rows_close(out, oracles.moe(x, in_floats(experts), *oracles.route(logits, 2)))


@pytest.mark.parametrize(
    ("gpu", "format", "tokens", "group_size"),
    [
        ("h100", "int8", 1, None),
        ("h100", "fp8", 2000, 96),
        ("a100", "fp8", 16, 128),
        ("h100", "int4 with zeros", 2000, 128),
        ("a100", "mxfp4", 1, None),
        ("mi300x", "nvfp4", 100, None),
        ("mi300x", "fp8", 300, None),
    ],
)
def test_it_compiles(gpu, format, tokens, group_size):
    """fp8 weights need no fp8 tensor cores, nor the GPU's own variant."""
    experts = weight_only(format, 32, 2880, 2880, "meta", group_size)
    plan = tw.explain(tw.moe_layer, *random_tokens(tokens, experts, torch.bfloat16), experts, 4, gpu=gpu)
    assert not any("quantise" in launch.name for launch in plan.launches)
    products = [launch for launch in plan.launches if launch.name.startswith(("gate", "down"))]
    assert [compile_launch(each, plan.gpu).metadata.shared > 0 for each in products] == [True, True]


def test_each_pair_of_formats_has_a_tuning_entry_of_its_own():
    def forms(weight):
        return [
            weight,
            *(tw.Weight.from_float(weight, f, inputs=i) for f in DTYPES for i in (None, DTYPES[f])),
        ]

    floats = random_experts(3, 48, 40, torch.float16, "meta")
    layers = [tw.Experts(gate_up, down) for gate_up in forms(floats.gate_up) for down in forms(floats.down)]
    keys = {key_of(problem_of(tw.moe_layer, *random_tokens(5, floats), each, 2)) for each in layers}
    assert len(keys) == 25


def test_each_scheme_has_a_tuning_entry_that_names_it():
    floats = random_experts(3, 256, 256, torch.bfloat16, "meta")
    keys = {
        scheme: key_of(problem_of(tw.moe_layer, *random_tokens(5, floats), floats.quantize(scheme), 2))
        for scheme in SCHEMES
    }
    assert len(set(keys.values())) == len(SCHEMES) and " bf12 " in keys["bf12"]


def test_refusals():
    gate_up, down = random_weight("int8", 3, 80, 48), random_weight("int8", 3, 48, 40)
    for changes, message in [
        ({"down_scale": down.scale}, "down_scale is given, but down is a Weight"),
        ({"gate_up_smooth": torch.ones(48)}, "gate_up is weight-only"),
        ({"down": down[:2]}, r"gate_up has shape \[3, 80, 48\]"),
        ({"down": down[0]}, r"down has shape \[48, 40\]"),
        ({"down": down.mT}, "down is of type Transposed"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            tw.Experts(**{"gate_up": gate_up, "down": down} | changes)
