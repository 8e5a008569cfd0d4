"""The smallest kernels that call a device function: rows of x against columns of y."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilework.pointwise import device_function

COLUMNS = 32


@triton.jit
def outer_kernel(x, y, out, FN: tl.constexpr, RESULTS: tl.constexpr, COLUMNS: tl.constexpr):
    """out[i, r, c] = FN(x[r], y[c])[i], for four rows in each block."""
    rows = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    results = FN(tl.load(x + rows), tl.load(y + columns))
    for i in tl.static_range(RESULTS):
        tl.static_assert(results[i].numel == 4 * COLUMNS)
        tl.store(out + (i * tl.num_programs(0) * 4 + rows) * COLUMNS + columns, results[i])


@gluon.jit
def gluon_outer_kernel(x, y, out, FN: gl.constexpr, RESULTS: gl.constexpr, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    rows = gl.program_id(0) * 4 + gl.arange(0, 4, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    results = FN(gl.load(x + rows), gl.load(y + columns))
    for i in gl.static_range(RESULTS):
        gl.store(out + (i * gl.num_programs(0) * 4 + rows) * COLUMNS + columns, results[i])


@triton.jit
def scalar_kernel(x, out, FN: tl.constexpr):
    """FN(tile, loaded scalar, literal)."""
    offsets = tl.arange(0, 128)
    tl.store(out + offsets, FN(tl.load(x + offsets), tl.load(x), 3))


def run_outer(program, x, y, kernel=outer_kernel):
    """A program's results on every pair from x and y, by the route that the device calls for."""
    if not (x.is_cuda or triton.knobs.runtime.interpret):
        return program(x[:, None], y[None, :])
    assert len(x) % 4 == 0 and len(y) == COLUMNS
    out = x.new_empty(len(program.outputs), len(x), len(y), dtype=y.dtype)
    kernel[(len(x) // 4,)](x, y, out, device_function(program), len(out), COLUMNS)
    return [result.cpu().to(dtype) for result, dtype in zip(out, program.outputs, strict=True)]
