"""`smoothquant` and `moe_smoothquant`. Codes and scales must equal the oracle's, bit for bit."""

import random

import pytest
import torch

import oracles
import tilework as tw
from support import INTERPRETED, LAYOUTS, dirty_memory, no_synchronisation, sizes
from tilework.runtime.compiler import compiled_kernel_count
from tilework.runtime.stores import store_widths

POLICIES = [
    tw.QuantPolicy("warp_per_row", rows=4, warps=4),
    tw.QuantPolicy("block_per_row", rows=2, warps=8),
    tw.QuantPolicy("two_pass", rows=1, warps=4, chunk=512),
]
every_policy = pytest.mark.parametrize(
    "policy",
    [
        pytest.param(None, id="default"),
        *(pytest.param(each, id=each.pipeline, marks=pytest.mark.no_twin) for each in POLICIES),
    ],
)


def random_rows(rows, columns, device, dtype=torch.float16, stride=None):
    x = torch.randn(rows, stride or columns, device=device) * torch.rand(rows, 1, device=device).mul(9).exp()
    return x.to(dtype)[:, :columns]


def check(x, smooth=None, policy=None, **rule):
    with dirty_memory():
        codes, scales = tw.smoothquant(x, smooth, policy=policy, **rule)
    expected_codes, expected_scales = oracles.smoothquant(x, smooth, **rule)
    assert codes.dtype == rule.get("dtype", torch.int8)
    assert torch.equal(scales, expected_scales if rule.get("group_size") else expected_scales[:, 0])
    assert torch.equal(codes.float(), expected_codes)
    return codes, scales


@every_policy
@sizes("smoothquant", lambda rows, *_: rows > 50)
def test_published_sizes(device, policy, rows, cols, stride):
    check(random_rows(rows, cols, device, stride=stride), torch.rand(cols, device=device) + 0.1, policy)


@sizes("moe_smoothquant", lambda tokens, *_: tokens > 20)
def test_published_sizes_for_experts(device, code_dtype, tokens, hidden, stride, experts, topk):
    x = random_rows(tokens, hidden, device, stride=stride)
    smooth, ids = (
        torch.rand(experts, hidden, device=device),
        torch.randint(experts, (tokens, topk)).to(device),
    )
    with dirty_memory():
        codes, scales = tw.moe_smoothquant(x, smooth, ids, dtype=code_dtype)
    for slot in range(topk):
        expected_codes, expected_scales = oracles.smoothquant(x, smooth[ids[:, slot]], code_dtype)
        assert torch.equal(codes[slot].float(), expected_codes)
        assert torch.equal(scales[slot], expected_scales[:, 0])


@every_policy
@pytest.mark.parametrize("group_size", [None, 128])
def test_dtypes_and_groups(device, dtype, code_dtype, policy, group_size):
    x, smooth = random_rows(9, 700, device, dtype), torch.rand(700, device=device).to(dtype)
    check(x, smooth, policy, dtype=code_dtype, group_size=group_size)


@every_policy
def test_truncation(device, policy):
    check(random_rows(33, 200, device), policy=policy, rounding="zero")


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_strides(device, seed):
    pick = random.Random(seed)
    rows, columns = pick.randint(1, 20 if INTERPRETED else 400), pick.choice([1, 31, 256, 1000, 20000])
    x = pick.choice(list(LAYOUTS.values()))(random_rows(rows, columns, device))
    smooth = pick.choice([None, torch.rand(2 * columns, device=device)[::2]])
    check(x, smooth, group_size=pick.choice([None, None, 1024 if columns > 1000 else 32, 2**20]))


def test_rounding_is_to_nearest_even(device):
    codes, scale = tw.smoothquant(torch.tensor([[127, 0.5, 1.5, 2.5, -2.5, 2.7]], device=device))
    assert (codes.tolist(), scale.tolist()) == ([[127, 0, 2, 2, -2, 3]], [1])


@pytest.mark.no_interpreter
def test_fp8_is_rounded_once(device):
    codes, _ = tw.smoothquant(torch.tensor([448, 400.2, 400.01], device=device), dtype=torch.float8_e4m3fn)
    assert codes.tolist() == [448, 416, 416]


@every_policy
@pytest.mark.parametrize("odd", [0, torch.nan, torch.inf, -torch.inf])
def test_a_row_of_zeros_or_one_that_is_not_finite_harms_no_other(device, code_dtype, policy, odd):
    x = random_rows(3, 13, device, torch.float32)
    expected_codes, expected_scales = oracles.smoothquant(x, dtype=code_dtype)
    x[1] *= odd != 0
    x[1, 5], expected_codes[1], expected_scales[1] = odd, 0, 1 if odd == 0 else torch.nan
    codes, scales = tw.smoothquant(x, dtype=code_dtype, policy=policy)
    assert torch.equal(codes.float(), expected_codes)
    torch.testing.assert_close(scales, expected_scales[:, 0], rtol=0, atol=0, equal_nan=True)


def test_extreme_magnitudes_get_finite_positive_scales(device):
    x = torch.tensor([[3.4e38, -1.7e38], [1e-37, 0], [1e-44, 0]], device=device)
    codes, scales = tw.smoothquant(x)
    assert (scales > 0).all() and scales.isfinite().all()
    assert ((codes.double() * scales[:, None] - x).abs() <= 0.501 * scales[:, None]).all()


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_an_id_out_of_range_gives_a_row_of_zeros(device, index_dtype):
    x, smooth = random_rows(2, 40, device), torch.ones(3, 40, device=device)
    ids = torch.tensor([[-1, 2], [3, torch.iinfo(index_dtype).min]], dtype=index_dtype, device=device)
    with dirty_memory():
        codes, scales = tw.moe_smoothquant(x, smooth, ids, rounding="zero")
    assert torch.equal(codes[1, :1].float(), oracles.smoothquant(x[:1], rounding="zero")[0])
    assert not codes[0].any() and not codes[1, 1].any() and scales[0].tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(24,), (2, 3, 24), (0, 24), (3, 0)])
def test_shapes_and_out(device, shape):
    x, batch = torch.randn(shape, device=device), shape[:-1]
    smooth, ids = torch.ones(4, shape[-1], device=device), torch.zeros(*batch, 2, device=device).int()
    codes, scales = tw.smoothquant(x)
    assert (codes.shape, scales.shape) == (shape, batch)
    assert ((codes * scales[..., None] - x).abs() <= 0.501 * scales[..., None]).all()
    assert tw.smoothquant(x, group_size=32)[1].shape == (*batch, min(shape[-1], 1))

    wide = torch.full((2, *batch, shape[-1] + 5), 99, dtype=torch.int8, device=device)
    out = wide[..., 2:-3], torch.empty(*batch[::-1], 2, device=device).permute(*range(len(batch), -1, -1))
    assert tw.moe_smoothquant(x, smooth, ids, out=out)[1] is out[1]
    assert torch.equal(out[0][0], codes) and torch.equal(out[1][1], scales)
    tw.smoothquant(-x, out=(out[0][1], out[1][0].zero_()))
    assert torch.equal(out[0][1], -codes) and torch.equal(out[1][0], scales)
    assert (wide[..., :2] == 99).all() and (wide[..., -3:] == 99).all()


@pytest.mark.no_interpreter
@torch._dynamo.config.patch(error_on_recompile=True)
def test_under_torch_compile(device):
    def both(x, smooth, ids):
        return *tw.smoothquant(x, smooth[0]), *tw.moe_smoothquant(x, smooth, ids)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 64, 300):
        ids = torch.randint(7, (tokens, 3), device=device)
        arguments = random_rows(tokens, 48, device), torch.rand(7, 48, device=device), ids
        assert all(map(torch.equal, compiled(*arguments), both(*arguments)))


@pytest.mark.gpu
def test_a_graph_replays_past_2_to_the_31():
    x = torch.zeros(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda")
    tw.smoothquant(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), no_synchronisation():
        codes, _ = tw.smoothquant(x)
    x[-3:].normal_(), graph.replay()
    assert torch.equal(codes[-3:].float(), oracles.smoothquant(x[-3:])[0])


def compile_for(columns, rows=4096, gpu="h100", **keywords):
    x = torch.empty(rows, columns, dtype=torch.bfloat16, device="meta")
    return tw.explain(tw.smoothquant, x, torch.empty(columns, device="meta"), gpu=gpu, **keywords).compile()[
        0
    ]


@pytest.mark.parametrize("columns", [96, 768, 7168, 70000])
def test_compiles_with_wide_stores(columns):
    assert store_widths(compile_for(columns))[0] == 16
    assert compile_for(columns, gpu="mi300x", group_size=32).asm["hsaco"]


def test_new_token_counts_reuse_a_few_kernels():
    before = compiled_kernel_count()
    for tokens in random.Random(0).sample(range(1, 8193), 200):
        x, ids = torch.empty(tokens, 512, device="meta"), torch.empty(tokens, 2, device="meta").int()
        tw.explain(tw.moe_smoothquant, x, x.new_empty(4, 512), ids, gpu="h100").compile()
    assert compiled_kernel_count() - before <= 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(2, 3).int()}, TypeError, "x is int32"),
        ({"smooth": torch.ones(4)}, ValueError, r"smooth has shape \[4\]; it must be \[3\]"),
        ({"smooth": 2.0}, TypeError, "smooth is of type float"),
        ({"dtype": torch.uint8}, TypeError, "dtype is uint8; use int8, float8_e4m3fn or"),
        ({"dtype": torch.float8_e4m3fn}, TypeError, r"out\[0\] is int8"),
        ({"dtype": torch.float8_e4m3fn, "rounding": "zero"}, ValueError, "only int8"),
        ({"rounding": "up"}, ValueError, "rounding is 'up'"),
        ({"group_size": 100, "out": None}, ValueError, "group_size is 100; it must be a power of two"),
        ({"out": [torch.ones(2, 3)]}, ValueError, "out holds 1 tensors"),
    ],
)
def test_bad_arguments_leave_the_outputs_untouched(arguments, error, message):
    out = torch.full((2, 3), 7, dtype=torch.int8), torch.full((2,), 7.0)
    with pytest.raises(error, match=message):
        tw.smoothquant(**{"x": torch.ones(2, 3), "out": out} | arguments)
    assert all((each == 7).all() for each in out)


def test_backward_raises():
    with pytest.raises(NotImplementedError, match="no backward pass"):
        tw.smoothquant(torch.ones(3, requires_grad=True))[1].backward()
