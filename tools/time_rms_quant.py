"""Time the example operator beside `torch.compile`. Run it with `PYTHONPATH=examples`."""

import functools

import torch
from rms_quant import plain, rms_quant

from tilework.bench.quant import CASES
from tilework.bench.timing import Check, measure


def error_of(x, gain, output):
    """In steps between codes."""
    exact = torch.nn.functional.rms_norm(x.double(), gain.shape, gain.double(), 1e-6)
    return ((output[0] * output[1].double() - exact).abs() / output[1]).max().item()


contenders = {"example": rms_quant, "torch.compile": torch.compile(plain, dynamic=False)}
for rows, columns in CASES["cuda"][1:]:
    gain = (torch.rand(columns, device="cuda") + 0.5).bfloat16()
    inputs = [(torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda"), gain) for _ in range(7)]
    results = measure(contenders, inputs, check=Check(functools.partial(error_of, *inputs[-1]), 0.501))
    print(
        f"{rows} x {columns}:",
        {name: each.failure or round(each.microseconds, 1) for name, each in results.items()},
    )
