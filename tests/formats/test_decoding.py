"""Hopper's decoding pipeline, under Policies of its own. The other files here reach it by default."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tilework as tw
from formats.test_experts import assert_matches, weight_only
from formats.test_four_bits import with_every_scale
from formats.test_mxfp4_fp8 import E4M3
from formats.weights import DTYPES, FORMATS, FOUR_BITS, meaning, random_weight
from moe.layers import random_experts, random_tokens
from support import assert_rows_close, dirty_memory
from test_extending import storing
from tilework.runtime.compiler import compile_launch

# Between them: every height, one and two consumers of one and two units, both epilogues, and split-K.
TILES = {
    "8": ("direct", 8, 64, 512, 4, 2),
    "16": ("cshuffle", 16, 128, 256, 8, 3, 2, 3),
    "32": ("direct", 32, 128, 128, 4, 3),
    "64": ("cshuffle", 64, 256, 64, 8, 4),
    "128": ("cshuffle", 128, 128, 128, 8, 2),
    "144": ("cshuffle", 144, 256, 128, 8, 2),
}


def policy(tiles):
    return tw.GemmPolicy("hopper-decoding", *TILES[tiles])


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
        ("144", 736, None, True),
    ],
)
def test_groups_of_every_height(format, tiles, inputs, group_size, gated):
    """With more tiles than SMs, a partial tile of columns, and operands of every shape."""
    ends = torch.tensor([0, 1, 33, 98, 227, 227, 1387, 1531], device="cuda")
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
    [(1, True, torch.bfloat16), (150, False, torch.half), (450, True, torch.bfloat16)],
)
def test_the_layer_chooses_it(format, tokens, interleaved, dtype):
    biases = {
        "gate_up_bias": torch.randn(7, 704, device="cuda"),
        "down_bias": torch.randn(7, 1088, device="cuda"),
    }
    experts = weight_only(format, 7, 1088, 352, "cuda", 64, interleaved=interleaved, **biases)
    dtype = torch.bfloat16 if format == "mxfp4" else dtype
    chosen = tw.explain(tw.moe_layer, *random_tokens(tokens, experts, dtype), experts, 2).policy
    assert {chosen.gate_up.pipeline, chosen.down.pipeline} == {
        "swapped" if tokens == 1 and format in DTYPES else "hopper-decoding"
    }
    assert_matches(experts, tokens, dtype)


@on_hopper
@pytest.mark.parametrize("tiles", ["16", "32", "64", "128"])
def test_fp8_activations_meet_scales_far_apart(tiles):
    weight = random_weight("mxfp4", 144, 608, device="cuda", inputs=E4M3)
    weight.scale.add_(torch.randint_like(weight.scale, 12)).add_(torch.randint_like(weight.scale[:, :1], 60))
    weight.scale[0], weight.scale[0, 1] = 127, 101
    a, expected = torch.eye(608, device="cuda").bfloat16() * 448, 448 * meaning(weight).T
    weight.scale[0, 1] = 90  # past the documented limit, so it counts as 101
    out = tw.gemm(a, weight.mT, out_dtype=torch.float32, policy=policy(tiles))
    assert torch.equal(out.double(), expected)


@on_hopper
@pytest.mark.parametrize("tiles", ["8", "144"])
def test_large_scales_may_begin_in_any_step(tiles):
    weight = random_weight("mxfp4", 1024, 1536, device="cuda")
    for column, group in enumerate(range(0, 48, 6)):
        weight.scale[128 * column + 17 * column % 128, group] = 129 + column
    a = torch.eye(1536, device="cuda").bfloat16()
    assert torch.equal(tw.gemm(a, weight.mT, policy=policy(tiles)).double(), meaning(weight).T)


@on_hopper
@pytest.mark.parametrize("tiles", ["16", "144"])
def test_a_users_epilogue(tiles):
    weight, a = random_weight("nvfp4", 80, 416, device="cuda"), torch.randn(150, 416, device="cuda").half()
    storing(3.0)
    assert tw.gemm(a, weight.mT, policy=replace(policy(tiles), epilogue="numbered")).eq(3).all()


@on_hopper
@pytest.mark.parametrize("format", ["int4", "int4 with zeros"])
def test_tall_tiles_round_int4_with_bf16_scales_as_dequantising_does(format):
    weight = with_every_scale(format, "cuda")
    out = tw.gemm(torch.eye(64, device="cuda").bfloat16(), weight.mT, policy=policy("144"))
    assert torch.equal(out, meaning(weight).T.bfloat16())


@pytest.mark.parametrize(
    ("out_dtype", "rounds"), [(torch.bfloat16, True), (torch.half, False), (torch.float32, False)]
)
def test_only_a_bf16_result_gets_rounded_weights(out_dtype, rounds):
    weight, a = (
        random_weight("int4", 4096, 512, group_size=128, device="meta"),
        torch.empty(4096, 512, device="meta"),
    )
    plan = tw.explain(tw.gemm, a.bfloat16(), weight.mT, out_dtype=out_dtype, gpu="h100")
    assert ("scales" in plan.launches[0].notes) == rounds


@pytest.mark.parametrize(
    ("format", "columns", "inputs", "group_size", "tiles", "message"),
    [
        ("int4", 24, 256, 128, "8", "not a multiple of 16"),
        ("int4", 32, 48, None, "8", "16-byte boundaries"),
        ("int4", 32, 192, 96, "8", "groups of 96 are no power of two"),
        ("int8", 32, 256, 128, "144", "no partial sums"),
    ],
)
def test_refusals(format, columns, inputs, group_size, tiles, message):
    weight, a = (
        random_weight(format, columns, inputs, group_size=group_size),
        torch.empty(8, inputs).bfloat16(),
    )
    with pytest.raises(ValueError, match=message):
        tw.explain(tw.gemm, a, weight.mT, policy=policy(tiles), gpu="h100")
    assert tw.explain(tw.gemm, a, weight.mT, gpu="h100").launches


@pytest.mark.parametrize("gpu", ["h100"])
@pytest.mark.parametrize(
    ("format", "keywords", "rows", "out_dtype"),
    [
        ("mxfp4", {"inputs": E4M3}, 70, torch.float32),
        ("nvfp4", {}, 32, torch.half),
        ("fp8", {}, 64, torch.half),
    ],
)
def test_default_policies_fit(gpu, format, keywords, rows, out_dtype):
    weight = random_weight(format, 32768, 512, device="meta", **keywords)
    a, by_row = torch.empty(rows, 512, device="meta").half(), torch.empty(rows, 1, device="meta").long()
    plan = tw.explain(
        tw.gemm, a, weight.mT, epilogue=torch.add, operands=[by_row], out_dtype=out_dtype, gpu=gpu
    )
    assert plan.policy.pipeline == "hopper-decoding"
    assert plan.compile()[-1].metadata.shared <= plan.gpu.shared_bytes


def test_a_policy_that_does_not_fit_is_refused_before_compiling():
    weight = random_weight("int4 with zeros", 256, 512, group_size=32)
    a, tall = torch.empty(8, 512).bfloat16(), replace(policy("144"), stages=4)
    with pytest.raises(ValueError, match="stages=4, but the shared memory of h100 holds 3"):
        tw.explain(tw.gemm, a, weight.mT, policy=tall, gpu="h100")
    with pytest.raises(ValueError, match="atomic=False"):
        replace(policy("16"), atomic=True)


def test_batch_invariance_does_not_depend_on_the_strides_of_x():
    experts, x = weight_only("int4", 4, 256, 256, "meta", 128), torch.empty(8, 257, device="meta").bfloat16()
    plans = [
        tw.explain(
            tw.moe_layer, each, torch.empty(8, 4, device="meta"), experts, 2, batch_invariant=True, gpu="h100"
        )
        for each in (x[:, :256], x[:, :256].contiguous())
    ]
    assert plans[0].policy == plans[1].policy


def touched_in_flight(sass):
    """The instructions that use an accumulator's registers between its wgmma and the wait for that."""
    groups, found = [set()], []
    for line in sass:
        if wgmma := re.search(r"GMMA\.64x(\d+)x\S+ R(\d+)", line):
            groups[-1] |= set(range(int(wgmma[2]), int(wgmma[2]) + int(wgmma[1]) // 2))
            groups += [set()] * ("gsb0" in line)
        elif wait := re.search(r"DEPBAR\.LE gsb0, 0x(\d)", line):
            groups = groups[-1 - int(wait[1]) :]
        elif set(map(int, re.findall(r"\bR(\d+)", line))) & set().union(*groups):
            found.append(line)
    return found


def test_an_accumulator_copied_in_flight_is_seen():
    sass = ["HGMMA.64x8x16.F32.BF16 R24, R28, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"]
    sass += ["MOV R6, R27", "WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R7, R26"]
    assert touched_in_flight(sass) == ["MOV R6, R27"]


@pytest.mark.parametrize("gpu", ["h100"])
@pytest.mark.parametrize(("scheme", "tokens"), [("int4", 128), ("mxfp4", 1), ("bf12", 4096)])
def test_compiled_wgmmas_overlap_and_keep_their_accumulators(gpu, scheme, tokens):
    experts = random_experts(32, 2880, 2880, torch.bfloat16, "meta").quantize(scheme)
    plan = tw.explain(tw.moe_layer, *random_tokens(tokens, experts, torch.bfloat16), experts, 4, gpu=gpu)
    (launch,) = (each for each in plan.launches if each.name == "down")
    sass = compile_launch(launch, plan.gpu).asm["sass"].splitlines()
    waits = sum("DEPBAR.LE gsb0" in line for line in sass)
    assert 0 < waits < sum("GMMA" in line for line in sass) and not touched_in_flight(sass)
