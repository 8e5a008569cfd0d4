"""What is particular to int4, MXFP4 and NVFP4. test_products.py and test_experts.py run them too."""

import pytest
import torch

import oracles
import tilework as tw
from formats.weights import FIXED_GROUPS, FOUR_BITS, in_floats, meaning, random_weight
from moe.layers import random_experts, random_tokens
from support import assert_rows_close

E4M3 = torch.float8_e4m3fn


def with_every_scale(format, device):
    """Each row has every code in both nibbles, and scales of its own."""
    codes = torch.arange(16, dtype=torch.uint8, device=device)
    codes = (codes + 16 * codes.roll(1)).repeat(256, 2)
    every_byte = torch.arange(256, dtype=torch.uint8, device=device)[:, None]
    if format == "mxfp4":  # from the least whose products are all normal floats, to the most that stay finite
        return tw.Weight(format, codes, torch.cat([every_byte, every_byte.flip(0)], 1).clamp(2, 252))
    if format == "nvfp4":
        scale = torch.cat([every_byte.roll(shift, 0) for shift in range(4)], 1)
        overall = torch.tensor(2.0**40, device=device)
        return tw.Weight(format, codes, scale.where(scale % 128 != 127, 0).view(E4M3), global_scale=overall)
    scale = torch.randn(256, 2, device=device).bfloat16() * 2.0 ** torch.randint(
        -60, 60, (256, 2), device=device
    )
    return tw.Weight("int4", codes, scale, zero=(every_byte % 17).repeat(1, 2) if "zeros" in format else None)


@pytest.mark.parametrize("format", FOUR_BITS)
@pytest.mark.parametrize("rows", [8, 64])
def test_every_code_with_every_scale(device, dtype, format, rows):
    """Times the identity, each result is one product, and so exact."""
    weight, pieces = with_every_scale(format, device), torch.eye(64, dtype=dtype, device=device).split(rows)
    out = torch.cat([tw.gemm(piece, weight.mT, out_dtype=torch.float32) for piece in pieces])
    assert torch.equal(out.double(), meaning(weight).T)
    assert torch.equal(weight.dequantize(torch.float64), meaning(weight))


def test_the_least_e8m0_is_not_zero(device):
    codes = torch.full((16, 16), 0x77, dtype=torch.uint8, device=device)
    weight = tw.Weight("mxfp4", codes, torch.zeros_like(codes[:, :1]).view(torch.float8_e8m0fnu))
    out = tw.gemm(torch.eye(32, device=device), weight.mT)
    assert (out == 6 * 2.0**-127).all()


def plainly_rounded(weight, format, zero_point):
    """Each group's scale comes from its extremes, as the formats' own specifications have it."""
    groups = weight.double().unflatten(-1, (-1, FIXED_GROUPS.get(format, 128)))
    low, high, peak = groups.amin(-1, True), groups.amax(-1, True), groups.abs().amax(-1, True)
    if format == "int4":
        scale = (high - low) / 15 if zero_point else peak / 7.5
        zero = (-low / scale).round() if zero_point else 8
        return ((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).flatten(-2)
    overall = peak.max() / (6 * 448)
    scale = (
        2 ** (peak.log2().floor() - 2)
        if format == "mxfp4"
        else (peak / 6 / overall).to(E4M3).double() * overall
    )
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    nearest = grid[((groups / scale).abs()[..., None] - grid).abs().argmin(-1)]
    return (nearest * groups.sign() * scale).flatten(-2)


@pytest.mark.parametrize(
    ("format", "zero_point", "share"),
    [("int4", False, 0.9), ("int4", True, 0.98), ("mxfp4", False, 0.99), ("nvfp4", False, 0.95)],
)
@pytest.mark.parametrize("size", [2.0**-60, 1, 2.0**60])
def test_rounding_loses_less_than_taking_the_extremes(format, zero_point, share, size):
    exact = torch.randn(2, 40, 512) * size
    weight = tw.Weight.from_float(exact, format, zero_point=zero_point)
    errors = [(each - exact).norm() for each in (meaning(weight), plainly_rounded(exact, format, zero_point))]
    assert errors[0] < share * errors[1]
    assert weight.nbytes <= 0.3 * exact.bfloat16().nbytes


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(3, 5, 150), (4, 6), (4, 0), (0, 4, 32)])
def test_rounding_a_partial_group_and_zeros(format, shape):
    exact = torch.randn(shape)
    exact[..., 0, :] = 0
    found = tw.Weight.from_float(exact, format).dequantize()
    assert found.shape == shape and not found[..., 0, :].any()
    assert (found - exact).norm() <= 0.14 * exact.norm()


def test_what_mxfp4_can_hold_comes_back_exactly():
    exact = meaning(random_weight("mxfp4", 30, 96)).float()
    assert torch.equal(tw.Weight.from_float(exact, "mxfp4").dequantize(), exact)


def test_statistics_spare_the_weights_of_large_inputs():
    floats = random_experts(2, 256, 128, torch.float32, "cpu")
    x, logits = random_tokens(600, floats)
    x[:, ::64] *= 10
    routes = oracles.route(logits, 1)
    stats = tw.Calibration(floats).observe(x[:300], routes[1][:300])
    exact = oracles.moe(x, floats, *routes)[300:]
    plain, weighed = (
        oracles.moe(x, in_floats(floats.quantize("int4", each)), *routes) for each in (None, stats)
    )
    assert (weighed[300:] - exact).norm() < 0.9 * (plain[300:] - exact).norm()


@pytest.mark.parametrize(
    ("scheme", "keywords"), [("int4", {"group_size": 24, "zero_point": True}), ("mxfp4", {}), ("nvfp4", {})]
)
def test_the_schemes_survive_a_cast(device, scheme, keywords):
    experts = random_experts(3, 64, 40, torch.float16, device).quantize(scheme, **keywords)
    x, logits = random_tokens(5, experts, torch.float16)
    expected = oracles.moe(x, in_floats(experts), *oracles.route(logits, 2))
    assert experts.down.format == scheme and (experts.down.zero is not None) == bool(keywords)
    assert_rows_close(tw.moe_layer(x, logits, experts.bfloat16(), 2), expected)


def test_kernels_refuse_steps_of_16():
    a, policy = torch.empty(8, 64).half(), tw.GemmPolicy("swapped", "direct", 16, 64, 16, 4, 2)
    with pytest.raises(ValueError, match="tile_k=16; use from 32"):
        tw.explain(tw.gemm, a, random_weight("nvfp4", 16, 64).mT, policy=policy, gpu="h100")


BYTES = torch.ones(4, 32, dtype=torch.uint8)
PARTS = {"int4": torch.ones(4, 2), "mxfp4": BYTES[:, :2], "nvfp4": torch.ones(4, 4).to(E4M3)}


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("int4", {"codes": BYTES.char()}, "codes is int8; use uint8"),
        ("int4", {"scale": torch.ones(3, 2)}, r"scale has shape \[3, 2\]"),
        ("int4", {"scale": torch.full((4, 2), torch.nan)}, "scale holds NaN"),
        ("int4", {"group_size": 16}, r"it must be \[4, 4\]"),
        ("int4", {"zero": BYTES[:, :1]}, r"zero has shape \[4, 1\]"),
        ("int4", {"zero": torch.ones(4, 2)}, "zero is float32"),
        ("int4", {"zero": 17 * BYTES[:, :2]}, "zero holds 17"),
        ("int4", {"global_scale": torch.ones(())}, "global_scale is given"),
        ("int4", {"inputs": torch.int8}, "inputs is given"),
        ("mxfp4", {"scale": torch.ones(4, 2)}, "scale is float32; use uint8"),
        ("mxfp4", {"scale": 255 * BYTES[:, :2]}, "NaN in e8m0"),
        ("mxfp4", {"group_size": 16}, "groups of 32"),
        ("mxfp4", {"inputs": torch.int8}, "inputs is int8"),
        ("mxfp4", {"zero": BYTES[:, :2]}, "zero is given"),
        ("nvfp4", {"scale": (127 * BYTES[:, :4]).view(E4M3)}, "scale holds NaN"),
        ("nvfp4", {"global_scale": torch.ones(3)}, r"global_scale has shape \[3\]"),
        ("nvfp4", {"global_scale": torch.ones(4).half()}, "global_scale is float16"),
        ("nvfp4", {"global_scale": torch.tensor(torch.inf)}, "global_scale holds NaN or infinity"),
    ],
)
def test_parts_that_disagree_are_refused_by_name(format, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.Weight(**{"format": format, "codes": BYTES, "scale": PARTS[format]} | changes)


@pytest.mark.parametrize("format", PARTS)
def test_what_cannot_be_rounded_is_refused(format):
    with pytest.raises(ValueError, match="7 inputs; in 4 bits it needs an even number"):
        tw.Weight.from_float(torch.ones(2, 7), format)
    with pytest.raises(ValueError, match="weight holds NaN"):
        tw.Weight.from_float(torch.full((2, 8), torch.nan), format)
