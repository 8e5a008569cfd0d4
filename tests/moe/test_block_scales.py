"""Block fp8 in the Hopper pipeline, whose first product also quantises the activations."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import oracles
import tilework as tw
from moe.layers import assert_close_in_eight_bits, eight_bit, random_tokens
from support import dirty_memory

FP8 = torch.float8_e4m3fn


def launch_names(*arguments, **keywords):
    return [each.name for each in tw.explain(tw.moe_layer, *arguments, gpu="h100", **keywords).launches]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("keywords", "activation"),
    [
        ({}, oracles.swiglu),
        ({"interleaved": True, "biases": True}, oracles.swiglu),
        ({"gated": False}, F.silu),
    ],
    ids=["halves", "interleaved", "ungated"],
)
def test_the_epilogue_quantises_as_a_launch_of_its_own_does(hopper, dtype, keywords, activation):
    experts = eight_bit(6, 400, 384, FP8, "cuda", "block", "shared", **keywords)
    x, logits = random_tokens(9000, experts, dtype)
    x[1::2] *= 4
    x[5] = 0
    arguments = x, logits, experts, 2
    fused = tw.explain(tw.moe_layer, *arguments).policy
    apart = replace(fused, gate_up=replace(fused.gate_up, epilogue="direct"))
    assert ["quantise for down" in launch_names(*arguments, policy=each) for each in (fused, apart)] == [
        False,
        True,
    ]
    with dirty_memory():
        out = tw.moe_layer(*arguments)
    assert torch.equal(out, tw.moe_layer(*arguments, policy=apart))
    some = slice(5, None, 15)  # the bound on the worst row's rounding is for hundreds of rows
    expected = oracles.moe(x[some], experts, *oracles.route(logits[some], 2), activation)
    assert_close_in_eight_bits(out[some], expected, FP8)
    x[7, 3] = torch.nan
    assert tw.moe_layer(*arguments).isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(("intermediate", "is_fused"), [(768, True), (704, False)])
def test_only_whole_groups_are_quantised_in_the_epilogue(intermediate, is_fused):
    experts = eight_bit(16, 2048, intermediate, FP8, "meta", "block", interleaved=True)
    names = launch_names(*random_tokens(8192, experts, torch.bfloat16), experts, 4)
    assert ("quantise for down" not in names) == is_fused
