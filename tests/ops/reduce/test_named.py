"""The named reductions against PyTorch in float64, under each schedule."""

import math
import random

import pytest
import torch

import tilework as tw
from ops.reduce.schedules import both_schedules, check, every_schedule, run
from support import INTERPRETED, LAYOUTS, sizes

NAMES = "sum mean prod sumsq norm rms max min absmax var std logsumexp argmax argmin".split()  # noqa: SIM905


@every_schedule
@sizes("multi_reduce", lambda shape, *_: math.prod(shape) > 4096)
def test_published_sizes(device, schedule, shape, kept_dims, reduce_dims):
    results = check(torch.randn(shape, device=device).half(), ["sum", "rms", "max"], reduce_dims, schedule)
    assert list(results[0].shape) == [shape[dim] for dim in kept_dims]


@both_schedules
@pytest.mark.parametrize("dims", [[0], [1]])
def test_every_name(device, dtype, schedule, dims):
    check((1 + torch.randn(5, 21, device=device) / 2).to(dtype), NAMES, dims, schedule)


@both_schedules
def test_values_that_are_not_finite(device, schedule):
    nan, inf = torch.nan, torch.inf
    rows = [
        [1, nan, 3, nan],
        [-inf] * 4,
        [inf, 1, inf, 0],
        [2, -inf, inf, 2],
        [1, 2, 2, 1],
        [-inf, -inf, 0, 0],
    ]
    check(torch.tensor(rows, device=device).repeat(1, 5), NAMES, [1], schedule)


@every_schedule
def test_nan_of_either_sign_reaches_the_extremes(device, schedule):
    x = torch.randn(5, 3000 if not INTERPRETED else 70, device=device)
    x[0, 3], x[1, -1], x[2], x[3] = torch.nan, -torch.nan, -x[2].abs(), x[3].abs()
    check(x, ["max", "min", "absmax", "sum"], [1], schedule)


@both_schedules
@pytest.mark.parametrize("input_dtype", [torch.bool, torch.uint8, torch.int8, torch.int32], ids=str)
def test_integers(device, schedule, input_dtype):
    x = torch.randint(-100, 100, (3, 40), device=device)
    check(x > 0 if input_dtype == torch.bool else x.to(input_dtype), NAMES, [1], schedule)


@every_schedule
def test_integer_sums_are_exact_in_64_bits(device, schedule):
    x = torch.randint(2**50, (2, 300), device=device)
    x[1] *= -1
    total, *_ = check(x, ["sum", "max", "min"], [1], schedule)
    assert total.tolist() == [sum(row) for row in x.tolist()]


@pytest.mark.parametrize("input_dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_eight_bit_floats(device, input_dtype):
    check((torch.rand(3, 40, device=device) + 1).to(input_dtype), ["sum", "absmax"], [1])


@every_schedule
def test_a_million_ones_twice(device, schedule):
    ones = torch.ones(1_000_003 if not INTERPRETED else 20_003, dtype=torch.float16, device=device)
    assert [run(ones, ["sum"], 0, schedule)[0].item() for _ in range(2)] == [len(ones)] * 2


@every_schedule
@pytest.mark.parametrize("value", [-3.0, 3.0])
def test_each_reduction_has_its_own_identity(device, schedule, value):
    results = run(torch.full((1001,), value, device=device), ["sum", "max", "min"], 0, schedule)
    assert [each.item() for each in results] == [1001 * value, value, value]


@both_schedules
def test_variance_at_a_large_mean(device, schedule):
    x = torch.tensor([[9999.0, 10001.0], [0.1, 0.1], [1e30, 1e30]], device=device)
    variance, deviation = run(
        x.repeat(1, 50 if INTERPRETED else 2048), ["var", "std"], 1, schedule, correction=0
    )
    assert variance[0].item() == pytest.approx(1, rel=1e-5)
    assert variance[1:].tolist() == deviation[1:].tolist() == [0, 0]


@both_schedules
def test_logsumexp_does_not_overflow(device, schedule):
    check(
        torch.randn(3, 50, device=device) + torch.tensor([[1e4], [-1e4], [90]], device=device),
        ["logsumexp"],
        [1],
        schedule,
    )


@both_schedules
@pytest.mark.parametrize("dims", [[0, 2], [2, 0]])
def test_the_lowest_index_wins_whatever_the_order_in_memory(device, schedule, dims):
    x = torch.randint(3, (9, 4, 7), device=device).float().permute(2, 1, 0)
    check(x, ["argmax", "argmin"], dims, schedule)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("correction", [0, 1.5, 5, 9])
def test_correction(device, correction):
    check(torch.randn(2, 5, device=device), ["var", "std"], [1], correction=correction)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@both_schedules
def test_empty_tensors(device, schedule):
    undefined = ["max", "min", "absmax", "argmax", "argmin"]
    x = torch.empty(3, 0, 2, device=device)
    check(x, [name for name in NAMES if name not in undefined], [1, 2], schedule)
    check(x, ["sum", *undefined], [0], schedule)
    for name in undefined:
        with pytest.raises(ValueError, match=f"leaves {name} no element"):
            tw.multi_reduce(x, ["sum", name], 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [[0], [1]])
def test_any_strides(device, layout, dims):
    check(LAYOUTS[layout](torch.randn(11, 60, device=device)), ["sum", "min"], dims)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_permutations_slices_and_dimensions(device, monkeypatch, seed):
    monkeypatch.setattr("tilework.ops.reduce.twin.CPU_PIECE", 64)
    pick = random.Random(seed)
    shape = [1]
    while math.prod(shape) < 30 or math.prod(shape) > (600 if INTERPRETED else 60_000):
        shape = [pick.choice([1, 2, 3, 8, 16, 17, 48, 200]) for _ in range(pick.randint(1, 5))]
    x = torch.randn(shape, device=device).to(pick.choice([torch.float16, torch.float32]))
    x = x[tuple(slice(pick.choice([0, 0, size // 3]), None, pick.choice([1, 1, 2])) for size in shape)]
    if pick.random() < 0.3:
        x = x.expand(3, *x.shape)
    x = x.permute(pick.sample(range(x.ndim), x.ndim))
    dims = pick.sample(range(x.ndim), pick.randint(1, x.ndim))
    names = pick.sample([name for name in NAMES if name != "prod"], 3)
    check(
        x, names, dims, {"splits": 1 + seed % 2 * pick.randint(1, 20)} if x.is_cuda or INTERPRETED else None
    )


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 1])
def test_more_than_2_to_the_31_elements(splits):
    x = torch.ones(2**15 + 1, 2**16, dtype=torch.int8, device="cuda")
    x[-1, -3] = 5
    schedule = splits and {"splits": splits}
    total, place = run(x, ["sum", "argmax"], None, schedule)
    assert (total.item(), place.item()) == (x.numel() + 4, x.numel() - 3)
    assert run(x, ["sum"], 0, schedule)[0].tolist() == [len(x)] * (2**16 - 3) + [len(x) + 4, len(x), len(x)]
    assert run(x, ["max"], 1, schedule)[0].tolist() == [1] * 2**15 + [5]


@pytest.mark.gpu
def test_more_than_2_to_the_31_rows():
    x = torch.ones(2**31 + 9, 1, dtype=torch.int8, device="cuda")
    x[-2] = 5
    assert torch.equal(run(x, ["sum"], 1, out_dtype=torch.int8)[0], x[:, 0])


@pytest.mark.no_interpreter
@pytest.mark.parametrize("dim", [0, 1, None])
def test_twenty_calls_give_identical_bits(device, dim):
    x = torch.randn(3000 if device.type == "cuda" else 300, 1000, device=device)
    first, *rest = (torch.stack(tw.multi_reduce(x, ["sum", "var", "logsumexp"], dim)) for _ in range(20))
    assert all(torch.equal(each, first) for each in rest)


def test_variance_of_large_integers(device):
    x = torch.tensor([range(1_700_000_000, 1_700_000_010), [-(2**63), 2**63 - 1] * 5], device=device)
    assert run(x, ["var"], 1, correction=0)[0][0].item() == pytest.approx(8.25, rel=1e-6)
    assert run(x[1, :2], ["std"], 0, correction=0)[0].item() == pytest.approx(2.0**63, rel=1e-6)


@pytest.mark.no_interpreter
def test_a_count_beyond_the_compute_dtype(device):
    x = torch.full((2**17,), 0.25, dtype=torch.float16, device=device)
    assert [each.item() for each in run(x, ["mean", "rms"], 0, compute_dtype=x.dtype)] == [0.25, 0.25]
