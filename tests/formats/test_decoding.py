"""Hopper's decoding pipeline, under Policies of its own. The other files here reach it by default."""

import pytest
import torch
import torch.nn.functional as F

import tilework as tw
from formats.test_experts import assert_matches, weight_only
from formats.test_four_bits import with_every_scale
from formats.test_mxfp4_fp8 import E4M3
from formats.weights import FORMATS, FOUR_BITS, meaning, random_weight
from moe.layers import random_tokens
from support import assert_rows_close, dirty_memory

# Between them: every height, one and two consumers of one and two units, and both epilogues.
TILES = {
    "8": ("direct", 8, 64, 512, 4, 2),
    "16": ("cshuffle", 16, 128, 256, 8, 3),
    "32": ("direct", 32, 128, 128, 4, 3),
    "64": ("cshuffle", 64, 256, 64, 8, 4),
    "128": ("cshuffle", 128, 256, 128, 8, 2),
}


def policy(tiles):
    return tw.GemmPolicy("decoding", *TILES[tiles])


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("hopper")(test))


@on_hopper
@pytest.mark.parametrize("format", FOUR_BITS)
@pytest.mark.parametrize(
    ("tiles", "dtype"), [("8", torch.bfloat16), ("128", torch.bfloat16), ("32", torch.half)]
)
def test_every_code_with_every_scale(format, tiles, dtype):
    weight, a = with_every_scale(format, "cuda"), torch.eye(64, dtype=dtype, device="cuda")
    if (format, dtype) == ("mxfp4", torch.half):
        with pytest.raises(ValueError, match="does not decode this format to float16"):
            tw.gemm(a, weight.mT, policy=policy(tiles))
        return
    out = tw.gemm(a, weight.mT, out_dtype=torch.float32, policy=policy(tiles))
    assert torch.equal(out.double(), meaning(weight).T)


@on_hopper
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tiles", "inputs", "group_size", "gated"),
    [
        ("8", 1184, 128, True),
        ("16", 768, 32, False),
        ("32", 416, None, True),
        ("64", 352, 128, False),
        ("128", 736, 64, True),
    ],
)
def test_groups_of_every_height(format, tiles, inputs, group_size, gated):
    """With more tiles than SMs, a partial tile of columns, and operands of every shape."""
    ends = torch.tensor([0, 1, 33, 98, 227, 227, 1500, 1531], device="cuda")
    weight = random_weight(format, 8, 3120, inputs, group_size=group_size, device="cuda")
    a, columns = torch.randn(1531, inputs, device="cuda").bfloat16(), 1560 if gated else 3120
    operands = [torch.randn(shape, device="cuda") for shape in [(columns,), (1531, 1), (1531, columns)]]

    def function(*values):
        *parts, by_column, by_row, whole = values
        return (F.silu(parts[0]) * parts[1] if gated else parts[0]) * by_row + by_column + whole

    with dirty_memory():
        out = tw.grouped_gemm(
            a, weight.mT, ends, gated=gated, epilogue=function, operands=operands, policy=policy(tiles)
        )
    runs = a.double().tensor_split(ends.tolist())
    exact = torch.cat([run @ matrix.T for run, matrix in zip(runs, meaning(weight), strict=False)])
    assert_rows_close(out, function(*exact.chunk(1 + gated, 1), *operands))


@on_hopper
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "interleaved", "dtype"),
    [(1, True, torch.bfloat16), (40, False, torch.half), (450, True, torch.bfloat16)],
)
def test_the_layer_chooses_it(format, tokens, interleaved, dtype):
    biases = {
        "gate_up_bias": torch.randn(7, 704, device="cuda"),
        "down_bias": torch.randn(7, 1088, device="cuda"),
    }
    experts = weight_only(format, 7, 1088, 352, "cuda", 64, interleaved=interleaved, **biases)
    dtype = torch.bfloat16 if format == "mxfp4" else dtype
    chosen = tw.explain(tw.moe_layer, *random_tokens(tokens, experts, dtype), experts, 2).policy
    assert chosen.gate_up.pipeline == chosen.down.pipeline == "decoding"
    assert_matches(experts, tokens, dtype)


@on_hopper
@pytest.mark.parametrize("tiles", ["16", "32", "64", "128"])
def test_fp8_activations_meet_scales_far_apart(tiles):
    weight = random_weight("mxfp4", 144, 608, device="cuda", inputs=E4M3)
    weight.scale.add_(torch.randint_like(weight.scale, 12)).add_(torch.randint_like(weight.scale[:, :1], 60))
    a = torch.eye(608, device="cuda").bfloat16() * 448
    out = tw.gemm(a, weight.mT, out_dtype=torch.float32, policy=policy(tiles))
    assert torch.equal(out.double(), 448 * meaning(weight).T)
