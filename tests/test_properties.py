"""Seeded random shapes, strides, dtypes and Policies. Memory is dirty, and guarded on both sides.

Between them the seeds reach every pipeline, so `make sanitize` runs this file under compute-sanitizer.
"""

import random

import pytest
import torch
import torch.nn.functional as F

import oracles
import tilework as tw
from formats.weights import FORMATS, meaning, random_weight
from moe.layers import random_experts, random_tokens
from ops.gemm.paths import random_matrix
from ops.reduce.schedules import check
from support import INTERPRETED, LAYOUTS, assert_gradients_match, assert_rows_close, dirty_memory
from tilework.pointwise import Program, trace


def seeds(count):
    return pytest.mark.parametrize("seed_number", range(count))


class Draw(random.Random):
    def size(self, most):
        return self.choice([self.randint(1, most), self.randint(1, most), min(most, 2 ** self.randint(0, 7))])

    def dtype(self, *others):
        return self.choice([torch.float32, torch.float16, *[torch.bfloat16] * (not INTERPRETED), *others])

    def strided(self, tensor):
        return self.choice(list(LAYOUTS.values()))(tensor)


@seeds(4)
def test_routing(device, seed_number):
    draw = Draw(seed_number)
    count, tokens = draw.size(200), draw.size(20)
    k, rule = (
        draw.randint(1, min(count, 9)),
        {"score": draw.choice(["softmax", "sigmoid"]), "renormalize": draw.random() < 0.5},
    )
    logits = draw.strided(torch.randn(tokens, count, device=device).to(draw.dtype()))
    policy = tw.RoutingPolicy(
        ["warp_per_row", "block_per_row"][seed_number % 2], draw.choice([4, 8]), draw.choice([2, 4])
    )
    with dirty_memory():
        weights, ids = tw.route(logits, k, **rule, policy=policy)
    expected = oracles.route(logits, k, **rule)
    assert torch.equal(ids, expected[1])
    assert_rows_close(weights, expected[0])


@seeds(3)
def test_sorting(device, seed_number):
    draw = Draw(seed_number)
    count, block, shape = draw.size(70), draw.size(40), (draw.size(90), draw.size(5))
    ids = draw.strided(
        torch.randint(-1, count + 1, shape, device=device, dtype=draw.choice([torch.int32, torch.int64]))
    )
    weights = draw.strided(torch.rand(shape, device=device))
    policy = tw.SortingPolicy(
        ["recount", "sum_counts", "read_scan"][seed_number], draw.choice([24, 64]), draw.choice([2, 4])
    )
    with dirty_memory():
        found = tw.moe_sorting(ids, weights, count, block, policy=policy)
    for actual, expected in zip(found, oracles.packed_sort(ids, weights, count, block), strict=True):
        assert actual[: len(expected)].tolist() == expected


@seeds(6)
def test_quantising(device, seed_number):
    draw = Draw(seed_number)
    x = draw.strided(torch.randn(draw.size(20), draw.size(700), device=device).to(draw.dtype()))
    smooth = draw.choice([None, torch.rand(x.shape[1], device=device)])
    rule = {"rounding": draw.choice(["nearest", "zero"]), "group_size": draw.choice([None, 32, 128])}
    pipeline = ["warp_per_row", "block_per_row", "two_pass"][seed_number % 3]
    with dirty_memory():
        codes, scales = tw.smoothquant(
            x, smooth, **rule, policy=tw.QuantPolicy(pipeline, 4, draw.choice([2, 4]), 64)
        )
    expected = oracles.smoothquant(x, smooth, **rule)
    assert torch.equal(codes.float(), expected[0]) and torch.equal(scales.view(len(x), -1), expected[1])


@seeds(8)
def test_gemm(device, seed_number, request):
    draw, pipeline = Draw(seed_number), ["pointer", "swapped", "tma", "hopper"][seed_number % 4]
    dtype, (m, n, k) = draw.dtype(torch.int8), (draw.size(200) for _ in range(3))
    tiles = (draw.choice([16, 32, 64]), draw.choice([32, 64]), draw.choice([32, 64]), 4, draw.randint(1, 3))
    split_k, strided = draw.randint(1, 3), draw.strided
    if pipeline in ("tma", "hopper"):  # TMA takes only aligned rows
        dtype, k, strided = torch.float16, 8 * draw.size(30), lambda tensor: tensor
        if device.type == "cuda":
            request.getfixturevalue("hopper")
        if pipeline == "hopper":
            pipeline, tiles, split_k = (
                "pointer" if INTERPRETED else pipeline,
                (128, 128, 64, 8, draw.randint(2, 4)),
                1,
            )
    policy = tw.GemmPolicy(
        pipeline, ["direct", "cshuffle"][seed_number // 4], *tiles, draw.randint(1, 3), split_k
    )
    a, b = (
        strided(random_matrix(m, k, dtype=dtype, device=device)),
        strided(random_matrix(3, n, k, dtype=dtype, device=device)).mT,
    )
    operand = draw.strided(torch.randn(draw.choice([1, m]), draw.choice([1, n]), device=device))
    first, second = sorted(draw.randint(0, m) for _ in range(2))
    options = {"epilogue": torch.add, "operands": (operand,), "out_dtype": torch.float32, "policy": policy}
    with dirty_memory():
        dense = tw.gemm(a, b[0], **options)
        grouped = tw.grouped_gemm(a, b, torch.tensor([first, second, m], device=device), **options)
    runs = [
        part.double() @ each.double() for part, each in zip(a.tensor_split([first, second]), b, strict=True)
    ]
    for actual, product in ((dense, a.double() @ b[0].double()), (grouped, torch.cat(runs))):
        assert_rows_close(actual.flatten(), (product + operand).flatten())


@pytest.mark.gpu
@seeds(len(FORMATS))
def test_decoding_on_hopper(hopper, seed_number):
    draw, format = Draw(seed_number), FORMATS[seed_number]
    m, n, k = draw.size(400), 16 * draw.size(20), 32 * draw.size(30)
    tile_m, warps = [8, 16, 32, 64, 128, 144, 144][seed_number], draw.choice([4, 8])
    tiles = tile_m, warps * draw.choice([16, 32]), draw.choice([64, 128]), warps, draw.randint(2, 3)
    split_k = draw.randint(1, 3) if tile_m < 144 else 1
    policy = tw.GemmPolicy("hopper-decoding", draw.choice(["direct", "cshuffle"]), *tiles, split_k=split_k)
    weight = random_weight(format, 3, n, k, group_size=draw.choice([32, 128]), device="cuda")
    a, ends = torch.randn(m, k, device="cuda").bfloat16(), [*sorted(draw.randint(0, m) for _ in range(2)), m]
    with dirty_memory():
        out = tw.grouped_gemm(a, weight.mT, torch.tensor(ends, device="cuda"), policy=policy)
    runs = zip(a.double().tensor_split(ends[:2]), meaning(weight), strict=True)
    assert_rows_close(out, torch.cat([run @ matrix.T for run, matrix in runs]))


@seeds(4)
def test_reducing(device, seed_number):
    draw = Draw(seed_number)
    x = draw.strided(
        torch.randn([draw.size(12) + 1 for _ in range(draw.randint(2, 4))], device=device).to(draw.dtype())
    )
    dims, names = (
        draw.sample(range(x.ndim), draw.randint(1, 2)),
        draw.sample(["sum", "rms", "max", "var", "argmin"], 2),
    )
    check(x, names, dims, {"splits": 1 + 2 * (seed_number % 2)} if x.is_cuda or INTERPRETED else None)


@seeds(3)
def test_the_layer_and_its_gradients(device, seed_number):
    draw = Draw(seed_number)
    count, dtype, interleaved = draw.randint(2, 9), draw.dtype(), draw.random() < 0.5
    experts = random_experts(
        count,
        8 + draw.size(90),
        8 + draw.size(90),
        dtype,
        device,
        layout=draw.strided,
        interleaved=interleaved,
    )
    x, logits = random_tokens([1, 13, 70][seed_number], experts)
    weights, ids = oracles.route(logits, 2)
    with dirty_memory():
        assert_rows_close(
            tw.moe_layer(draw.strided(x), logits, experts, 2), oracles.moe(x, experts, weights, ids)
        )
    assert_gradients_match(
        lambda x: tw.fused_moe(x, experts, weights.float(), ids),
        lambda x: oracles.moe(x, experts, weights, ids),
        [x],
        dtype,
    )


UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.abs,
    torch.neg,
    torch.sin,
    F.silu,
    F.gelu,
    F.softplus,
    lambda x: x.clamp(-1, 2),
]
BINARY = [
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.lerp(x, y, 0.3),
]


def random_expression(draw, depth):
    if depth == 0:
        place, factor = draw.randint(0, 1), draw.uniform(-1.5, 1.5)
        return lambda *inputs: inputs[place] * factor
    operation = draw.choice(UNARY + 2 * BINARY)
    operands = [random_expression(draw, depth - 1) for _ in range(1 if operation in UNARY else 2)]
    return lambda *inputs: operation(*[each(*inputs) for each in operands])


@seeds(4)
def test_random_expressions_and_their_derivatives(device, seed_number):
    function = random_expression(Draw(seed_number), 4)
    x, y = torch.randn(2, 16, 16, device=device)
    exact = [each.double().requires_grad_() for each in (x, y)]
    expected = function(*exact)
    assert_rows_close(
        tw.gemm(x, torch.eye(16, device=device), epilogue=function, operands=(y,)), expected.detach()
    )
    derivative = Program.parse(trace(function, (torch.float32,) * 2, derivative=True))
    slopes = torch.autograd.grad(expected.sum(), exact, materialize_grads=True)
    assert_rows_close(torch.cat(derivative(x, y, torch.ones_like(x)), 1), torch.cat(slopes, 1))


def test_the_guards_notice_a_stray_write():
    with pytest.raises(AssertionError, match="wrote outside"), dirty_memory():
        tensor = torch.empty(4)
        tensor.as_strided((1,), (1,), tensor.storage_offset() + 4).zero_()
