"""A server loads every kernel that any token count needs before it takes a request."""

import contextlib
import gc
import weakref

import pytest
import torch

import tilework as tw
from moe.layers import random_experts, random_tokens
from tilework.moe.api import FUSED_MOE, MOE_LAYER
from tilework.runtime import operator, plan
from tilework.runtime.compiler import kernel_key
from tilework.runtime.explain import warm_up
from tilework.runtime.gpu import named_gpu


@pytest.fixture
def loaded(monkeypatch):
    """The kernels that were loaded, for an H100 whose launches do nothing."""
    keys = []

    def load(launch, gpu, device):
        keys.append(kernel_key(launch, gpu))
        return lambda places, stream: None

    monkeypatch.setattr(operator, "gpu_of", lambda device: named_gpu("h100"))
    monkeypatch.setattr(plan, "load", load)
    monkeypatch.setattr(plan, "current_stream", lambda device: 0)
    yield keys
    for each in (FUSED_MOE, MOE_LAYER):
        each.forget_plans()


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_no_token_count_loads_a_kernel_afterwards(loaded, scheme):
    experts = random_experts(16, 128, 64, torch.bfloat16, "cpu")
    x, logits = random_tokens(1500, experts)
    experts = experts.quantize(scheme) if scheme else experts
    warm_up(1000, tw.moe_layer, x[:7], logits[:7], experts, 4)
    warmed = len(loaded)
    assert len(set(loaded)) > 8
    for count in range(1, 1001):
        tw.moe_layer(x[:count], logits[:count], experts, 4)
    assert len(loaded) == warmed


@pytest.mark.parametrize("look", [lambda *args: warm_up(4, *args), tw.explain], ids=["warm_up", "explain"])
def test_looking_at_a_call_frees_the_callers_tensors_at_once(loaded, look):
    """vLLM sizes its KV cache from the peak of the run in which every layer warms up."""
    experts = random_experts(16, 128, 64, torch.bfloat16, "cpu")

    def layer():
        x, logits = random_tokens(4, experts)
        with contextlib.suppress(ValueError):  # explain finds no GPU
            look(tw.moe_layer, x, logits, experts, 4)
        return weakref.ref(x)

    layer()  # a first call traces and imports
    gc.disable()
    try:
        assert layer()() is None
    finally:
        gc.enable()
