"""vLLM's own kernels on our outputs. These run where vLLM is installed."""

import importlib
from unittest import mock

import pytest
import torch

import oracles
from moe.layers import random_experts, random_tokens
from support import assert_rows_close
from tilework.bench.layer.cases import SHAPES, rounded
from tilework.bench.layer.vllm import quant_config
from tilework.compat import vllm as ours

pytestmark = pytest.mark.gpu


@pytest.fixture
def theirs():
    return pytest.importorskip("vllm.model_executor.layers.fused_moe")


@pytest.mark.parametrize(("tokens", "mapped"), [(33, False), (3000, False), (3000, True)])
def test_its_experts_give_the_same_layer_from_our_routing_and_sort(theirs, tokens, mapped):
    experts = random_experts(16, 512, 256, torch.bfloat16, "cuda")
    x, logits = random_tokens(tokens, experts)
    options, numbers = {}, torch.arange(16, device="cuda", dtype=torch.int32)
    if mapped:
        logits = torch.randn(tokens, 32, device="cuda")
        numbers = torch.cat([numbers, torch.full_like(numbers, -1)])[torch.randperm(32)]
        options = {"global_num_experts": 32, "expert_map": numbers}
    stock_routes, routes = (each.fused_topk(x, logits, 4, True) for each in (theirs, ours))
    torch.testing.assert_close(routes, stock_routes)

    def layer(library):
        return library.fused_experts(x.clone(), experts.gate_up, experts.down, *routes[:2], **options)

    stock = layer(theirs)
    caller = importlib.import_module(theirs.fused_experts.__module__)
    with mock.patch.object(caller, "moe_align_block_size", side_effect=ours.moe_align_block_size) as sort:
        assert torch.equal(layer(theirs), stock)
    sort.assert_called()
    expected = oracles.moe(x, experts, routes[0], numbers[routes[1]])
    assert_rows_close(stock, expected)
    assert_rows_close(layer(ours), expected)


@pytest.mark.parametrize("tokens", [1, 100, 5000])
@pytest.mark.parametrize("pad", [False, True])
def test_the_sort_differs_only_in_the_order_within_an_expert(theirs, tokens, pad):
    align = importlib.import_module(f"{theirs.__name__}.moe_align_block_size").moe_align_block_size
    ids = torch.rand(tokens, 70, device="cuda").topk(4).indices.int()
    stock, output = (each(ids, 32, 70, pad_sorted_ids=pad) for each in (align, ours.moe_align_block_size))
    assert [(each.shape, each.dtype) for each in output] == [(each.shape, each.dtype) for each in stock]
    assert torch.equal(output[1], stock[1]) and torch.equal(output[2], stock[2])
    length = int(stock[2])
    keys = stock[1].repeat_interleave(32)[:length].long() << 32 | stock[0][:length]
    assert torch.equal(output[0], torch.cat([keys.sort().values.int(), stock[0][length:]]))


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-block"])
def test_its_quant_config_gives_the_same_layer(theirs, scheme):
    weights = rounded(SHAPES["granite"].random_weights(torch.bfloat16, torch.Generator("cuda")), scheme)
    x = torch.randn(50, 1024, dtype=torch.bfloat16, device="cuda")
    routes = ours.fused_topk(x, torch.randn(50, 32, device="cuda"), 4, True)[:2]
    stock, output = (
        each.fused_experts(x.clone(), *weights[:2], *routes, quant_config=quant_config(weights)).double()
        for each in (theirs, ours)
    )
    # vLLM rounds to bf16 once more before it quantises the activations, so some codes differ.
    assert (output - stock).norm() < (0.015 if scheme == "int8" else 0.03) * stock.norm()
