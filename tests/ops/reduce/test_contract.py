"""Shapes, dtypes, outputs, memory and refusals."""

import random
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilework as tw
from ops.reduce.schedules import check, every_schedule, run
from support import no_synchronisation
from tilework.ops.reduce.twin import reduce_on_cpu
from tilework.runtime.compiler import compiled_kernel_count

LARGE = [((128, 56, 56, 256), (0, 1, 2)), ((128, 256, 56, 56), (0, 2, 3)), ((4, 2**24), 1), ((512, 2**16), 0)]


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2, 3, 4), -1), ((2, 3, 4), [0, -1]), ((2, 3), None), ((2, 3), ()), ((), 0), ((1, 1), 1)],
)
def test_shapes_are_pytorchs(device, shape, dim, keepdim):
    x = torch.randn(shape, device=device)
    torch.testing.assert_close(run(x, ["sum"], dim, keepdim=keepdim), (x.sum(dim, keepdim),))


def test_dtypes(device, dtype):
    x = torch.tensor([[1.5, 2.5, 4096, 1]], device=device)
    total, place = run(x, ["sum", "argmax"], 1, out_dtype=dtype)
    torch.testing.assert_close((total, place), (x.sum(1).to(dtype), x.argmax(1)), rtol=0, atol=0)
    torch.testing.assert_close(run(x, ["max"], 1, compute_dtype=dtype)[0], x.amax(1).to(dtype))
    torch.testing.assert_close(run(x, ["sum"], 1, compute_dtype=torch.int32)[0], x.int().sum(1).int())


@every_schedule
@pytest.mark.parametrize("interleaved", [False, True])
def test_outputs_may_be_slices_of_one_buffer(device, schedule, interleaved):
    x = torch.randint(9, (3, 20, 5), device=device).float()
    memory = torch.full((3, 5, 3) if interleaved else (3, 3, 5), -1, dtype=torch.float16, device=device)
    first, gap, second = memory.unbind(2 if interleaved else 0)
    results = run(x, ["sum", "max"], 1, schedule, out=(first, second))
    assert (
        results[0] is first and torch.equal(first, x.sum(1).half()) and torch.equal(second, x.amax(1).half())
    )
    assert (gap == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("atomic", [False, True])
def test_a_graph_replays_and_takes_only_the_promised_memory(atomic):
    x = torch.randn(300, 7000, device="cuda").mT[::2]
    keywords = {"policy": tw.ReducePolicy(8, 64, 4, 2, splits=9, atomic=atomic)}
    check(x, ["sum", "max"], [1], {"splits": 9, "atomic": atomic})
    promised = tw.explain(tw.multi_reduce, x, ["max", "min"], 0, **keywords).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    tw.multi_reduce(x, ["max", "min"], 0, **keywords)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= promised + 2 * 300 * 4
    with no_synchronisation():
        tw.multi_reduce(x, ["max", "min"], 0, **keywords)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = tw.multi_reduce(x, ["max", "min"], 0, **keywords)
    for _ in range(2):
        x.mul_(0.5), graph.replay()
        torch.testing.assert_close(results, (x.amax(0), x.amin(0)))


@pytest.mark.parametrize(("shape", "dim"), LARGE)
def test_workspace_stays_under_two_percent(shape, dim):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    for names in (["sum", "mean", "max", "absmax", "rms"], ["var", "logsumexp", "argmax", "argmin"]):
        assert tw.explain(tw.multi_reduce, x, names, dim, gpu="h100").workspace_bytes < 0.02 * x.nbytes


@pytest.mark.parametrize(("shape", "dim"), LARGE)
def test_reads_are_16_bytes_wide(shape, dim):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
    kernel = tw.explain(tw.multi_reduce, x, ["sum", "max"], dim, gpu="h100").compile()[0]
    assert set(re.findall(r"ld\.global\S*", kernel.asm["ptx"])) <= {"ld.global.v4.b32"}
    assert set(re.findall(r"cp\.async\.c.* (0x\w+),", kernel.asm["ptx"])) == {"0x10"}


@pytest.mark.parametrize("gpu", ["h100", "mi300x"])
@pytest.mark.parametrize(
    ("names", "atomic"), [(["var", "argmax", "logsumexp"], False), (["sum", "max", "min"], True)]
)
def test_compiles(gpu, names, atomic):
    x, policy = (
        torch.empty(9, 50, 33, 7, device="meta"),
        tw.ReducePolicy(8, 32, 4, 2, splits=5, atomic=atomic),
    )
    kernels = tw.explain(tw.multi_reduce, x, names, (0, 2), policy=policy, gpu=gpu).compile()
    assert len(kernels) == 2 + atomic and all(
        each.asm["hsaco" if gpu == "mi300x" else "cubin"] for each in kernels
    )


def test_new_token_counts_reuse_a_few_kernels():
    def compile_for(counts):
        for tokens in counts:
            tw.explain(
                tw.multi_reduce, torch.empty(tokens, 512, device="meta"), ["absmax"], 0, gpu="h100"
            ).compile()
        return compiled_kernel_count()

    pick, before = random.Random(0), compiled_kernel_count()
    warmed = compile_for(round(8192 ** (step / 199)) for step in range(200))
    assert warmed - before <= 12
    assert compile_for(pick.randint(1, 8192) for _ in range(200)) == warmed


@pytest.mark.parametrize("dims", [[0], [1], [0, 1]])
def test_the_twin_works_in_small_pieces(dims):
    x, largest = torch.randn(2048, 2048).bfloat16(), 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            nonlocal largest
            result = func(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not func.is_view:
                largest = max(largest, result.numel())
            return result

    out = [torch.empty_like(each) for each in check(x, ["var", "argmax"], dims)]
    with Watch():
        reduce_on_cpu(out, x, "var&argmax", dims, False, 1, torch.float32, None)
    assert 0 < largest <= x.numel() // 16


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dim": (1, -1)}, ValueError, "repeats a dimension; name each of 0 to 1"),
        ({"dim": 2}, ValueError, "dim is 2; it must be from -2 to 1"),
        ({"dim": 1.0}, TypeError, "dim is of type float"),
        ({"reductions": ["sum", "median"]}, ValueError, r"\[1\] is 'median'; use 'sum', 'mean'.*'argmin'"),
        ({"reductions": "sum"}, TypeError, "pass a list"),
        ({"reductions": [torch.sum, "max"]}, TypeError, "pass a Reduction"),
        ({"reductions": []}, ValueError, "number of reductions is 0"),
        ({"reductions": ["sum"] * 3}, ValueError, "out holds 2 tensors; it must hold 3"),
        ({"reductions": ["sum", "argmax"]}, TypeError, r"out\[1\] is float32; use int64"),
        ({"x": torch.ones(2, 3).double()}, TypeError, "x is float64"),
        ({"compute_dtype": torch.float64}, TypeError, "compute_dtype is float64"),
        ({"out_dtype": torch.float16}, TypeError, r"out\[0\] is float32; use float16"),
        ({"keepdim": True}, ValueError, r"out\[0\] has shape \[2\]; it must be \[2, 1\]"),
    ],
)
def test_bad_arguments_leave_the_outputs_untouched(arguments, error, message):
    out = torch.full((2, 2), 7.0)
    good = {"x": torch.ones(2, 3), "reductions": ["sum", "max"], "dim": 1, "out": list(out)}
    with pytest.raises(error, match=message):
        tw.multi_reduce(**good | arguments)
    assert (out == 7).all()


def test_an_output_may_not_be_part_of_the_input():
    x = torch.ones(2, 3)
    with pytest.raises(ValueError, match="shares memory with x"):
        tw.multi_reduce(x, ["sum"], 1, out=[x[:, 0]])


@pytest.mark.parametrize("name", ["prod", "var", "argmax"])
def test_an_atomic_merge_is_refused_without_an_atomic(name):
    policy = tw.ReducePolicy(1, 64, 4, 1, splits=2, atomic=True)
    with pytest.raises(ValueError, match="use atomic=False"):
        tw.explain(tw.multi_reduce, torch.ones(9), ["sum", name], 0, policy=policy, gpu="h100")
