"""Scales of groups along K, and of blocks."""

import random

import pytest
import torch
import torch.nn.functional as F

import tilework as tw
from ops.gemm.paths import every_path, factors, random_matrix
from support import assert_rows_close

# Hopper sums a step's fp8 products in about 14 bits, so those are judged as float16 results are.
JUDGED_AS = {torch.int8: torch.float32, torch.float8_e4m3fn: torch.float16}


def scaled(factor, rows, columns):
    """A random scale for each block of `rows` x `columns`, and the factor in float64 with them applied."""
    *groups, height, width = factor.shape
    scale = torch.rand(*groups, -(-height // rows), -(-width // columns), device=factor.device) + 0.1
    spread = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return scale, factor.double() * spread[..., :height, :width]


@every_path
@pytest.mark.parametrize(("group", "block"), [(128, (128, 128)), (32, (64, 1)), (512, (64, 32))], ids=str)
@pytest.mark.parametrize("half", [None, 128, 88])
def test_partial_blocks(device, path, code_dtype, group, block, half):
    a, b = factors(70, 2 * half if half else 200, 304, code_dtype, device)
    (a_scale, left), (b_scale, right) = scaled(a, 1, group), scaled(b, *block)
    keywords, expected = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": torch.float32}, left @ right
    if half:
        keywords |= {"gated": True, "epilogue": lambda gate, up: F.relu(gate) + 2 * up}
        expected = F.relu(expected[:, :half]) + 2 * expected[:, half:]
    assert_rows_close(path.run(tw.gemm, a, b, **keywords), expected, JUDGED_AS[code_dtype])


@pytest.mark.no_twin
@pytest.mark.parametrize("seed", range(16))
def test_random_tiles(device, code_dtype, seed):
    pick = random.Random(seed)
    tiles = pick.choice([16, 64, 128]), pick.choice([32, 128, 256]), pick.choice([32, 64, 128, 256])
    pipeline = pick.choice(["pointer", "swapped", "tma"])
    policy = tw.GemmPolicy(pipeline, "direct", *tiles, 8, 2, split_k=pick.choice([1, 2]))
    a, b = factors(40, 288, 400, code_dtype, device, groups=(3,))
    a_scale, left = scaled(a, 1, pick.choice([64, 128]))
    b_scale, right = scaled(b, pick.choice([32, 128]), pick.choice([1, 64, 128]))
    offsets = torch.tensor([7, 7, 40], device=device)
    keywords = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": torch.float32, "policy": policy}
    expected = torch.cat([left[:7] @ right[0], left[7:] @ right[2]])
    assert_rows_close(tw.grouped_gemm(a, b, offsets, **keywords), expected, JUDGED_AS[code_dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("tile_n", [128, 256])
@pytest.mark.parametrize(
    ("group", "block"), [(128, (128, 128)), (256, (128, 256)), (None, (256, 128)), (128, None)], ids=str
)
def test_blocks_in_the_hopper_pipeline(hopper, tile_n, group, block):
    """Each block takes several tiles, and the last of each side is partial."""
    a, b = factors(9000, 648, 592, torch.float8_e4m3fn, "cuda", groups=(3,))
    a_scale, left = scaled(a, 1, group) if group else (None, a.double())
    b_scale, right = scaled(b, *block) if block else (None, b.double())
    policy = tw.GemmPolicy("hopper", "cshuffle", 128, tile_n, 128, 8, 3)
    keywords = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": torch.float16, "policy": policy}
    out = tw.grouped_gemm(a, b, torch.tensor([70, 70, 9000], device="cuda"), **keywords)
    assert_rows_close(out, torch.cat([left[:70] @ right[0], left[70:] @ right[2]]))


def test_blocks_of_a_grouped_product(device):
    a, b = factors(12, 130, 200, torch.int8, device, groups=(3,))
    b_scale, right = scaled(b, 128, 128)
    out = tw.grouped_gemm(
        a, b, torch.tensor([0, 4, 9], device=device), b_scale=b_scale, out_dtype=torch.float32
    )
    expected = torch.cat([a[:4].double() @ right[1], a[4:9].double() @ right[2], right.new_zeros(3, 130)])
    assert_rows_close(out, expected)


@pytest.mark.parametrize("group_size", [None, 64])
def test_what_smoothquant_returns_goes_straight_in(device, group_size):
    x, weight = random_matrix(2, 5, 150, device=device), random_matrix(24, 150, device=device)
    (a, a_scale), (b, b_scale) = (tw.smoothquant(each, group_size=group_size) for each in (x, weight))
    out = tw.gemm(a, b.T, a_scale=a_scale, b_scale=b_scale.t(), out_dtype=torch.float32)
    expected = x.double() @ weight.double().T
    assert (out - expected).norm() < 0.015 * expected.norm()


@pytest.mark.no_twin
@pytest.mark.no_interpreter
@pytest.mark.parametrize("pipeline", ["tma", "hopper"])
def test_fast_sums_stay_far_inside_fp8s_own_rounding(device, hopper, pipeline):
    a, b = factors(300, 520, 4096, torch.float8_e4m3fn, device)
    policy = tw.GemmPolicy(pipeline, "cshuffle", 128, 256, 128, 8, 3, fast_sums=True)
    out, expected = tw.gemm(a, b, out_dtype=torch.float32, policy=policy), a.double() @ b.double()
    assert ((out - expected).norm(dim=1) < 2**-8 * expected.norm(dim=1)).all()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a_scale", (4, 4)), ("a_scale", (4, 300)), ("b_scale", (3, 5)), ("b_scale", (7, 200))],
)
def test_a_misshapen_scale(name, shape):
    with pytest.raises(ValueError, match=f"{name} has shape .* a block's length must be a power of two"):
        tw.gemm(*factors(4, 200, 300, torch.int8), **{name: torch.ones(shape)})


@pytest.mark.parametrize("gpu", ["h100", "mi355x"])
@pytest.mark.parametrize("rows", [3, 4096])
def test_compiles(gpu, rows):
    a, b = factors(rows, 1024, 4096, torch.float8_e4m3fn, "meta")
    scales = {"a_scale": scaled(a, 1, 128)[0], "b_scale": scaled(b, 128, 128)[0]}
    plan = tw.explain(tw.gemm, a, b, gpu=gpu, **scales)
    assert all(kernel.metadata.shared <= plan.gpu.shared_bytes for kernel in plan.compile())
