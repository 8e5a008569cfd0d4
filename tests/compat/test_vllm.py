"""vLLM's signatures, against oracles. `test_with_vllm.py` runs them against vLLM itself."""

import enum
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import oracles
from moe.layers import assert_close_in_eight_bits, eight_bit, random_experts, random_tokens
from support import assert_rows_close, dirty_memory
from tilework.compat import vllm


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("index_dtype", [None, torch.int64])
def test_fused_topk(device, score, index_dtype):
    logits = torch.randn(5, 20, device=device)
    weights, ids, numbers = vllm.fused_topk(logits[:, :1], logits, 3, True, index_dtype, score)
    expected_weights, expected_ids = oracles.route(logits, 3, score=score, renormalize=True)
    torch.testing.assert_close(weights, expected_weights.float())
    assert (ids.dtype, numbers.dtype) == (index_dtype or torch.int32, torch.int32)
    assert ids.tolist() == expected_ids.tolist()
    assert numbers.tolist() == [[5 * slot + token for slot in range(3)] for token in range(5)]


def assert_aligned(output, ids, experts, block, relabel=lambda expert: expert):
    entries, labels, count = (each.tolist() for each in output)
    expected, owners = oracles.flat_sort(ids, experts, block)
    assert count == [len(expected)]
    assert entries == expected + [ids.numel()] * (len(entries) - len(expected))
    assert labels == [relabel(each) for each in owners] + [-1] * (len(labels) - len(owners))


@pytest.mark.parametrize(
    ("tokens", "experts", "block", "pad", "capacity"),
    [
        (0, 4, 8, False, 0),
        (1, 64, 16, False, 48),
        (40, 10, 16, False, 270),
        (40, 10, 16, True, 272),
        (33, 40, 48, False, 1979),
        (500, 33, 64, False, 3579),
        pytest.param(32768, 256, 64, False, 114432, marks=pytest.mark.no_interpreter),
    ],
)
def test_moe_align_block_size(device, tokens, experts, block, pad, capacity):
    ids = torch.randint(-1, experts, (tokens, 3), device=device).int()
    with dirty_memory():
        output = vllm.moe_align_block_size(ids, block, experts, pad_sorted_ids=pad)
    assert [len(each) for each in output] == [capacity, -(-capacity // block), 1]
    assert_aligned(output, ids, experts, block)


def test_moe_align_block_size_with_an_expert_map(device):
    numbers = [-1, 2, 0, -1, 1, -1]
    expert_map, ids = torch.tensor(numbers, device=device).int(), torch.randint(6, (30, 2), device=device)
    assert_aligned(vllm.moe_align_block_size(ids, 4, 6, expert_map), ids, 6, 4, numbers.__getitem__)
    local = vllm.moe_align_block_size(ids, 4, 6, expert_map, ignore_invalid_experts=True)
    assert_aligned(local, expert_map[ids], 3, 4)


def gpt_oss(gate, up):
    gate = torch.minimum(gate, torch.tensor(7.0))
    return (up.clip(-7, 7) + 1) * gate / (1 + torch.exp(-1.702 * gate))


@pytest.mark.parametrize(
    ("name", "form", "activation"),
    [
        ("silu", {}, oracles.swiglu),
        ("gelu", {}, lambda gate, up: F.gelu(gate) * up),
        ("gelu_tanh", {}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        ("swigluoai", {"interleaved": True}, gpt_oss),
        ("silu_no_mul", {"gated": False}, F.silu),
        ("gelu_no_mul", {"gated": False}, F.gelu),
        ("gelu_tanh_no_mul", {"gated": False}, lambda x: F.gelu(x, approximate="tanh")),
        ("relu2_no_mul", {"gated": False}, lambda x: x.clip(min=0) ** 2),
    ],
)
def test_fused_experts(device, name, form, activation):
    experts = random_experts(4, 32, 16, torch.float32, device, biases=True, **form)
    x, logits = random_tokens(9, experts)
    weights, ids = oracles.route(logits, 2)
    member = enum.Enum("MoEActivation", {"MEMBER": name}).MEMBER
    config = SimpleNamespace(quant_dtype=None, w1_bias=experts.gate_up_bias, w2_bias=experts.down_bias)
    tensors = (4 * x, experts.gate_up, experts.down, weights.float(), ids)
    out = vllm.fused_experts(*tensors, member, quant_config=config)
    assert_rows_close(out, oracles.moe(4 * x, experts, weights, ids, activation))


def test_fused_experts_with_an_expert_map(device):
    experts = random_experts(3, 32, 16, torch.float16, device)
    x, expert_map = random_tokens(20, experts)[0], torch.tensor([-1, 2, 0, -1, 1, -1], device=device).int()
    weights, ids = oracles.route(torch.randn(20, 6, device=device), 2)
    out = vllm.fused_experts(
        x, experts.gate_up, experts.down, weights.float(), ids, "silu", False, 6, expert_map
    )
    assert_rows_close(out, oracles.moe(x, experts, weights, expert_map[ids]))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"apply_router_weight_on_input": True}, "apply_router_weight_on_input is True"),
        ({"activation": "swiglustep"}, "activation is 'swiglustep'; use 'silu'"),
        ({"quant_config": SimpleNamespace(quant_dtype="nvfp4")}, "quant_config.quant_dtype is 'nvfp4'"),
        ({"global_num_experts": 5, "expert_map": torch.zeros(4).int()}, r"expert_map has shape \[4\]"),
    ],
)
def test_fused_experts_names_an_unsupported_option(option, message):
    tensors = torch.zeros(3, 6), torch.zeros(2, 8, 6), torch.zeros(2, 6, 4), torch.zeros(3, 2)
    with pytest.raises(ValueError, match=message):
        vllm.fused_experts(*tensors, torch.zeros(3, 2).int(), **option)


def test_other_unsupported_options_are_named():
    with pytest.raises(ValueError, match="return_scatter_idx is True"):
        vllm.moe_align_block_size(torch.zeros(3, 2).int(), 4, 4, return_scatter_idx=True)
    with pytest.raises(ValueError, match="scoring_func is 'tanh'"):
        vllm.fused_topk(torch.zeros(3, 2), torch.zeros(3, 4), 2, True, scoring_func="tanh")


def test_unsigned_ids_go_from_routing_to_the_sort(device):
    logits = torch.tensor([[0.0, 2, 1]], device=device)
    _, ids, _ = vllm.fused_topk(logits, logits, 2, True, torch.uint32)
    assert vllm.moe_align_block_size(ids, 4, 3)[1].tolist() == [1, 2]


def test_scaled_int8_quant(device):
    x = torch.randn(2, 3, 50, device=device)
    codes, scales, zero_point = vllm.scaled_int8_quant(x)
    expected = oracles.smoothquant(x.view(6, 50))
    assert torch.equal(codes.float(), expected[0].view_as(x)) and torch.equal(scales, expected[1])
    assert zero_point is None
    for option in ({"scale": scales}, {"symmetric": False}):
        with pytest.raises(ValueError, match=f"^{next(iter(option))} is"):
            vllm.scaled_int8_quant(x, **option)


@pytest.mark.parametrize("scales", ["column", "block"])
def test_eight_bit_experts(device, code_dtype, scales):
    experts = eight_bit(3, 160, 136, code_dtype, device, scales)
    x, logits = random_tokens(7, experts, torch.float16)
    routes = vllm.fused_topk(x, logits, 2, True)[:2]
    config = {
        "quant_dtype": code_dtype,
        "per_act_token_quant": scales == "column",
        "block_shape": [128, 128] if scales == "block" else None,
        "w1_scale": experts.gate_up_scale,
        "w2_scale": experts.down_scale,
    }

    def run(**changes):
        quant_config = SimpleNamespace(**config | changes)
        return vllm.fused_experts(x, experts.gate_up, experts.down, *routes, quant_config=quant_config)

    assert_close_in_eight_bits(run(), oracles.moe(x, experts, *routes), code_dtype)
    per_tensor = {"per_act_token_quant": False, "block_shape": None}
    for changes in ({"a1_scale": x}, {"w2_zp": x}, {"block_shape": [64, 64]}, per_tensor):
        with pytest.raises(ValueError, match=f"quant_config.{next(iter(changes))} is"):
            run(**changes)
