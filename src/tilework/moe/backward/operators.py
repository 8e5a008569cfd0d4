"""The backward pass's two steps that are not products. Their callers give them contiguous tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tilework.moe.backward.kernel import Inputs, Outputs, activation_gradients_kernel
from tilework.moe.plan import combine_launch
from tilework.ops.gemm.outer import STEP, take_rows
from tilework.pointwise import Program, device_function
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, Varying
from tilework.runtime.operator import Operator
from tilework.runtime.policy import Policy
from tilework.runtime.problem import Problem, result

_ROWS, _COLUMNS = STEP // 16, 256  # 16 bytes for each thread of four warps


@dataclass(frozen=True)
class ActivationProblem(Problem):
    """`kernel.Inputs` and `kernel.Outputs` describe the tensors. A result that is not wanted has no rows."""

    entries: Buffer
    weights: Buffer
    kept: Buffer
    upstream: Buffer | None
    activation: str
    derivative: str
    pairing: str
    wants_activations: bool

    @property
    def width(self) -> int:
        return self.kept.shape[1] // (1 if self.pairing == "none" else 2)

    def results(self) -> tuple[Buffer, ...]:
        rows, dtype = self.entries.shape[0], self.kept.dtype
        back = 0 if self.upstream is None else rows
        return (
            result(0, (back, self.kept.shape[1]), dtype),
            result(1, (back,), torch.float32),
            result(2, (rows if self.wants_activations else 0, self.width), dtype),
        )


def _activation_launches(problem: ActivationProblem, policy: Policy, gpu: Gpu) -> Iterator[Launch]:
    projected, weights, activations = problem.outputs
    tensors = (problem.entries, problem.weights, problem.kept, problem.upstream)
    arguments = {
        "inputs": Inputs(*tensors, Varying(problem.kept.shape[0]), problem.width, problem.pairing),
        "outputs": Outputs(projected, weights, activations if problem.wants_activations else None),
        "ACTIVATION": device_function(Program.parse(problem.activation)),
        "DERIVATIVE": device_function(Program.parse(problem.derivative)),
        "ROWS": _ROWS,
        "COLUMNS": _COLUMNS,
    }
    blocks = problem.entries.numel // _ROWS
    yield Launch("through the activation", activation_gradients_kernel, blocks, arguments)


def _activation_on_cpu(
    out: Sequence[torch.Tensor],
    entries: torch.Tensor,
    weights: torch.Tensor,
    kept: torch.Tensor,
    upstream: torch.Tensor | None,
    activation: str,
    derivative: str,
    pairing: str,
    wants_activations: bool,
) -> None:
    for each in out:
        each.zero_()
    rows = (entries < len(kept)).nonzero().flatten()
    parts = kept[entries[rows]].float().tensor_split(1 if pairing == "none" else 2, 1)
    shares = weights.flatten()[entries[rows], None].float()
    activations = Program.parse(activation)(*parts).float()
    if wants_activations:
        out[2][rows] = (activations * shares).to(kept.dtype)
    if upstream is not None:
        out[1][rows] = (activations * upstream[rows]).sum(1)
        gradients = Program.parse(derivative)(*parts, upstream[rows] * shares)
        if pairing != "none":
            gradients = torch.stack(gradients, 1 if pairing == "halves" else 2).flatten(1)
        out[0][rows] = gradients.to(kept.dtype)


@dataclass(frozen=True)
class SumProblem(Problem):
    rows: Buffer
    places: Buffer  # [tokens, k]: each route's row, or the number of rows if it has none

    def results(self) -> tuple[Buffer, ...]:
        return (result(0, (self.places.shape[0], self.rows.shape[1]), self.rows.dtype),)


def _sum_launches(problem: SumProblem, policy: Policy, gpu: Gpu) -> Iterator[Launch]:
    rows, places = problem.rows, problem.places
    yield combine_launch(rows, places, rows.shape[0], problem.outputs[0], places.shape[1], gpu)


def _sum_on_cpu(out: Sequence[torch.Tensor], rows: torch.Tensor, places: torch.Tensor) -> None:
    out[0].copy_(take_rows(rows, places.flatten()).unflatten(0, places.shape).sum(1, dtype=torch.float32))


def _no_choice(problem: Problem, gpu: Gpu) -> Policy:
    return Policy()


activation_gradients = Operator(
    "activation_gradients", ActivationProblem, Policy, _no_choice, _activation_launches, _activation_on_cpu
)
sum_routes = Operator("sum_routes", SumProblem, Policy, _no_choice, _sum_launches, _sum_on_cpu)
