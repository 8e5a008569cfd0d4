import json
import re

import pytest
import torch

import tilework as tw
from moe.layers import random_experts, random_tokens
from tilework.bench.layer import tuner
from tilework.moe import tuning
from tilework.ops.gemm.portable import backend as portable


def test_a_cpu_and_bad_flags_are_refused(refusal):
    assert "nothing to tune on a CPU" in refusal("tune", "granite", "--device", "cpu")
    assert "No model is named nothing" in refusal("tune", "nothing")
    assert "--dtype is 'int3'" in refusal("tune", "granite", "--dtype", "int3")


@pytest.mark.parametrize("gpu", ["h100", "a100", "mi300x"])
@pytest.mark.parametrize("tokens", [1, 200, 8192])
def test_every_card_has_candidates(gpu, tokens):
    experts = random_experts(24, 512, 256, torch.bfloat16, "meta")
    plans = tuner.candidates((*random_tokens(tokens, experts), experts, 4), gpu)
    assert len({plan.policy for plan in plans}) >= 5


@pytest.mark.parametrize("scheme", ["bf12", "mxfp4-fp8"])
def test_packed_weights_have_candidates(scheme):
    experts = random_experts(24, 512, 256, torch.bfloat16, "meta").quantize(scheme)
    plans = tuner.candidates((*random_tokens(16, experts, torch.bfloat16), experts, 4), "h100")
    assert len({plan.policy for plan in plans}) >= 5
    portable = "swapped" if scheme == "bf12" else "pointer"
    assert {plan.policy.down.pipeline for plan in plans[1:]} == {portable, "hopper-decoding"}


def test_fp32_has_candidates():
    experts = random_experts(24, 512, 256, torch.float32, "meta")
    assert len(tuner.candidates((*random_tokens(128, experts), experts, 4), "h100")) >= 5


@pytest.mark.gpu
def test_later_calls_use_what_was_found(tilework, refusal, tmp_path, monkeypatch):
    path = tmp_path / "new" / "tuning.json"
    monkeypatch.setenv("TILEWORK_TUNING", str(path))
    monkeypatch.setattr(portable, "TRIALS", [("swapped", "direct", 16, 32, 128, 4, 2)])
    monkeypatch.setattr(tuner, "_LEAST_GAIN", 0.01)  # so that any other Policy beats the default
    monkeypatch.setattr(tuner, "_best_pairs", lambda calls, plans: [plans[1].policy])
    result = tilework("tune", "24x4x512x256", "--tokens", 4)
    assert re.search(r"24x4x512x256 bfloat16, 4 tokens: [\d.]+ us before", result.stdout), result.output
    assert len(json.loads(path.read_text())["entries"]) == 1

    tuning._entries_in_use.cache_clear()
    experts = random_experts(24, 512, 256, torch.bfloat16, "cuda")
    assert tw.explain(tw.moe_layer, *random_tokens(3, experts), experts, 4).policy.down.tile_n == 32
    path.write_text("{")
    assert f"{path} is damaged" in refusal("tune", "24x4x512x256")
