"""No forward call makes a float copy of the weights."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import tilework as tw
from formats.weights import FORMATS, random_weight
from moe.layers import random_experts, random_tokens
from tilework.formats import SCHEMES


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("tokens", [1, 128])
def test_a_plans_workspace_is_for_the_tokens_alone(scheme, tokens):
    """Each route's activations and output in bf16, and room for their codes and for the sort. One token's
    routes may also have two partial sums of the output, in fp32."""
    experts = random_experts(32, 2880, 2880, torch.bfloat16, "meta").quantize(scheme)
    plan = tw.explain(tw.moe_layer, *random_tokens(tokens, experts, torch.bfloat16), experts, 4, gpu="h100")
    assert plan.workspace_bytes < 2 * tokens * 4 * (2880 + 2880) * 2 + (tokens == 1) * 4 * 2880 * 2 * 4


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        call()
    events = [each for each in recording.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("format", "keywords"), [*((each, {}) for each in FORMATS), ("mxfp4", {"inputs": torch.float8_e4m3fn})]
)
def test_the_twin_holds_a_few_slices(format, keywords):
    matrix = random_weight(format, 1, 64, 4096, group_size=128, **keywords)
    weight = tw.Weight.of(matrix.packed().map(lambda each: torch.cat([each] * 64, 1)))
    experts = tw.Experts(weight, weight, gated=False)
    x, logits = random_tokens(3, experts, torch.float32)
    in_bf16 = 2 * weight.shape.numel()
    assert peak_bytes(lambda: tw.moe_layer(x, logits, experts, 1)) < in_bf16 / 4


def test_a_copy_would_show():
    weight = random_weight("int4", 64, 4096)
    assert peak_bytes(weight.dequantize) >= 4 * weight.shape.numel()
