"""The layer benchmark's reference, costs and sizing."""

from dataclasses import replace

import pytest
import torch

import oracles
import tilework as tw
from formats.weights import FORMATS, in_floats, random_weight
from support import assert_rows_close
from tilework.bench.ceilings import Ceilings, measure_ceilings
from tilework.bench.layer import choosing, contenders, sizing
from tilework.bench.layer.cases import DEFAULT_MODELS, DEFAULT_TOKENS, SHAPES, Shape, Weights
from tilework.bench.layer.reference import plain_layer
from tilework.bench.layer.vllm_tiles import tuned_tiles
from tilework.formats import FORMATS as KINDS

CPU = torch.device("cpu")


def test_the_reference_follows_the_definition():
    shape = Shape("tiny", 5, 2, 8, 6)
    weights = shape.random_weights(torch.float64, torch.Generator().manual_seed(0))
    x, logits = torch.randn(7, 8, dtype=torch.float64), torch.randn(7, 5, dtype=torch.float64)

    expected = torch.zeros_like(x)
    for token in range(7):
        best = logits[token].argsort(descending=True)[:2]
        for expert, share in zip(best, logits[token, best].softmax(0), strict=True):
            gate, up = (weights.gate_up[expert] @ x[token]).split(6)
            expected[token] += share * weights.down[expert] @ (gate * gate.sigmoid() * up)
    torch.testing.assert_close(plain_layer(x, logits, weights, 2), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_reference_decodes_weights_by_itself(monkeypatch, format):
    weights = Weights(*(random_weight(format, 3, *sides, group_size=32) for sides in ((80, 72), (72, 40))))
    monkeypatch.setattr(KINDS[weights.down.format], "decode", None)
    x, logits = torch.randn(7, 72, dtype=torch.float64), torch.randn(7, 3, dtype=torch.float64)
    expected = oracles.moe(
        x, in_floats(tw.Experts(*weights[:2])), *oracles.route(logits, 2, renormalize=True)
    )
    assert_rows_close(plain_layer(x, logits, weights, 2), expected, torch.float32)


@pytest.mark.parametrize(
    ("model", "tokens", "touched", "microseconds"),
    [("qwen3", 1, 8, 23.4), ("dsv3", 1024, 256, 875), ("mixtral", 8192, 8, 7247), ("olmoe", 8192, 64, 1035)],
)
def test_an_h100s_floor_is_the_longer_of_reading_and_multiplying(model, tokens, touched, microseconds):
    shape, h100 = SHAPES[model], Ceilings(3.22e12, 797e12)
    floor = h100.floor_microseconds(touched * shape.expert_parameters * 2, shape.flops(tokens))
    assert floor == pytest.approx(microseconds, rel=0.005)


def test_the_memory_bound_is_two_intermediates_and_the_output():
    assert Shape("tiny", 5, 3, 100, 7).bound_bytes(10, torch.bfloat16) == 2 * (30 * 7 + 30 * 100 + 10 * 100)


def test_every_default_gpu_cell_has_tuned_tiles_for_vllm():
    for model in DEFAULT_MODELS["cuda"]:
        for tokens in DEFAULT_TOKENS["cuda"]:
            (tiles,) = tuned_tiles(SHAPES[model], tokens, "bf16", False)
            assert tiles in tuned_tiles(replace(SHAPES[model], name="other"), tokens, "bf16", False)
            assert len(tuned_tiles(replace(SHAPES[model], skew=1), tokens, "bf16", False)) > 1


@pytest.mark.parametrize("scheme", ["bf16", "int8", "fp8", "fp8-block"])
@pytest.mark.parametrize(("experts", "k"), [(4096, 1), (128, 8), (64, 6), (16, 2)])
def test_other_cells_have_a_few_tilings_that_fit_and_one_of_their_height(scheme, experts, k):
    shape, itemsize = Shape("other", experts, k, 2048, 1408), 2 if scheme == "bf16" else 1
    for tokens in (1, 2, 3, 7, 24, 50, 100, 200, 300, 700, 1500, 3000, 5000, 10**6):
        choices = tuned_tiles(shape, tokens, scheme.removesuffix("-block"), scheme == "fp8-block")
        assert 2 <= len(choices) <= 8
        height = next((each for each in (16, 32, 64) if tokens * k / experts <= each), 128)
        assert height in [tiles["BLOCK_SIZE_M"] for tiles in choices]
        for m, n, depth, *_, stages in (tiles.values() for tiles in choices):
            assert (m + n) * depth * itemsize * stages <= 227 << 10


def test_a_peers_settings_are_timed_once_for_a_cell(monkeypatch):
    timed = []
    monkeypatch.setattr(choosing, "_chosen", {})
    monkeypatch.setattr(choosing, "quick_microseconds", lambda work: timed.append(work()[0]) or timed[-1])
    settings = {1: (3, 1, 2), 2: (5,)}
    for tokens, best in [(1, 1), (1, 1), (2, 5)]:
        layer = choosing.at_its_best(lambda x, logits, each: each, settings.get, SHAPES["granite"], "peer")
        assert layer(torch.ones(tokens, 8), torch.ones(tokens, 32)) == best
    assert timed == [3, 1, 2]


def test_a_peer_whose_own_library_is_broken_is_absent(monkeypatch, tmp_path):
    (tmp_path / "deep_gemm.py").write_text("raise ImportError('no libnvrtc')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(contenders.PEERS, "deepgemm", contenders.PEERS["deepgemm"]._replace(module="torch"))
    found = contenders.find_peers(["deepgemm"], torch.device("cuda"), "fp8-block")
    assert found == ({}, {"deepgemm": "importing it raised ImportError: no libnvrtc"})


@pytest.mark.parametrize(
    ("peer", "sizes", "reason"),
    [
        ("deepgemm", (8, 2, 256, 192), "multiples of 128"),
        ("deepgemm", (8, 2, 1536, 128), "above 1024"),
        ("triton-kernels", (8, 6, 256, 128), "power of two"),
    ],
)
def test_a_peer_says_which_shapes_it_cannot_take(peer, sizes, reason):
    with pytest.raises(ValueError, match=reason):
        contenders.PEERS[peer].build(Shape("odd", *sizes), None)


@pytest.mark.parametrize(
    ("scheme", "timed"),
    [
        ("fp8", {"vllm", "vllm-tuned"}),
        (None, {"vllm", "vllm-tuned", "sonicmoe", "transformers", "triton-kernels"}),
        ("fp8-block", {"vllm", "vllm-tuned", "deepgemm"}),
        ("mxfp4", {"humming", "humming-grouped", "triton-kernels"}),
        ("mxfp4-fp8", {"humming", "humming-grouped"}),
        ("bf12", set()),
    ],
)
def test_a_peer_is_timed_only_in_its_own_schemes(monkeypatch, scheme, timed):
    installed = {
        name: peer._replace(module="torch", import_rest=lambda: None)
        for name, peer in contenders.PEERS.items()
    }
    monkeypatch.setattr(contenders, "PEERS", installed)
    present, absent = contenders.find_peers(contenders.default_peers(scheme), torch.device("cuda"), scheme)
    assert set(present) == timed and all("it is timed only in" in reason for reason in absent.values())


def test_skewed_logits_follow_zipfs_law():
    logits = Shape("tiny", 4, 1, 8, 8, skew=1).random_logits(20000, torch.Generator().manual_seed(0))
    shares = logits.argmax(1).bincount().sort(descending=True).values / 20000
    torch.testing.assert_close(shares, torch.tensor([12, 6, 4, 3]) / 25, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("bf16_rate", "fp32_rate", "free", "tokens", "dtype"),
    [
        (2e12, 2e11, 2**34, 1024, torch.bfloat16),
        (1e10, 1e11, 2**34, 64, torch.float32),  # no bf16 instructions
        (1e8, 1e9, 2**34, 16, torch.float32),
        (2e12, 2e11, 2**20, 16, torch.bfloat16),
    ],
)
def test_the_trial_is_sized_to_the_cpu(monkeypatch, bf16_rate, fp32_rate, free, tokens, dtype):
    rates = {torch.bfloat16: bf16_rate, torch.float32: fp32_rate}
    monkeypatch.setattr(sizing, "_cpu_flops_per_second", lambda shape, dtype: rates[dtype])
    monkeypatch.setattr(sizing, "free_bytes", lambda device: free)
    assert sizing.choose_trial(CPU) == (SHAPES["granite"], tokens, dtype)


@pytest.mark.gpu
def test_measured_ceilings_are_a_gpus():
    ceilings = measure_ceilings(torch.device("cuda"))
    assert 5e10 < ceilings.bytes_per_second < 2e13
    assert 1e12 < ceilings.flops_per_second < 1e16
