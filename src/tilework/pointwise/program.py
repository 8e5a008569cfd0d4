"""A traced function as a straight line of typed steps, and its text. SwiGLU reads:

    v0: float32 = input(); v1: float32 = input(); v2: float32 = silu(v0); v3: float32 = mul(v2, v1); return v3

Besides the primitives, a step can be `input()`, `constant(number)` or `cast(value)`. The text is one line,
because Inductor copies an operator's arguments into a comment of the code that it generates.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch

from tilework.pointwise.primitives import PRIMITIVES

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_ARITIES = {"input": 0, "cast": 1} | {name: each.source.count("{}") for name, each in PRIMITIVES.items()}


class Step(NamedTuple):
    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # the numbers of earlier steps
    literal: str = ""  # a constant's value. As text, NaN equals itself and -0.0 differs from 0.0

    @property
    def number(self) -> float:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)

    def renumbered(self, numbers: dict[int, int] | list[int]) -> "Step":
        return self._replace(operands=tuple(numbers[operand] for operand in self.operands))


@dataclass(frozen=True)
class Program:
    """Make one with `Program.parse`. Two programs are equal when their texts are."""

    text: str
    steps: tuple[Step, ...] = field(compare=False, repr=False)
    results: tuple[int, ...] = field(compare=False, repr=False)

    def __post_init__(self) -> None:
        # Before Python 3.12, filling a cached_property takes a lock, which Dynamo cannot enter.
        _ = self.inputs, self.outputs, self._sources, self._last_uses

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> "Program":
        """Read what `trace` returned. Only known words pass, since they end up in generated source."""
        *lines, last = text.split("; ")
        try:
            steps = tuple(_parse_step(line, index) for index, line in enumerate(lines))
            results = _parse_names(last.removeprefix("return "), len(steps))
            if not results or format_program(steps, results) != text:
                raise ValueError("not in canonical form")
        except (KeyError, ValueError) as error:
            raise ValueError(f"Expected a program from tilework.pointwise.trace, got {text!r}.") from error
        return Program(text, steps, results)

    @cached_property
    def inputs(self) -> tuple[torch.dtype, ...]:
        return tuple(step.dtype for step in self.steps if step.op == "input")

    @cached_property
    def outputs(self) -> tuple[torch.dtype, ...]:
        return tuple(self.steps[result].dtype for result in self.results)

    def check_one_result(self, name: str) -> None:
        if len(self.results) != 1:
            raise ValueError(f"{name} returns several tensors; it must return one.")

    def is_linear_in(self, argument: int) -> bool:
        """True only if f(a + b, rest) = f(a, rest) + f(b, rest), up to rounding. May miss some that are."""
        linear = {argument}
        for index, step in enumerate(self.steps):
            additive = [operand in linear for operand in step.operands]
            fixed = [argument not in self._sources[operand] for operand in step.operands]
            match step.op:
                case "constant":
                    is_linear = step.number == 0
                case "add" | "sub":
                    is_linear = all(additive)
                case "mul":
                    is_linear = (additive[0] and fixed[1]) or (fixed[0] and additive[1])
                case "div":
                    is_linear = additive[0] and fixed[1]
                case "where":
                    is_linear = fixed[0] and additive[1] and additive[2]
                case _:
                    is_linear = False
            if is_linear:
                linear.add(index)
        return linear.issuperset(self.results)

    def reads(self, argument: int) -> bool:
        return any(argument in self._sources[result] for result in self.results)

    def unused_by(self, result: int) -> list[int]:
        """The arguments that step `result` does not depend on, so that it may lack their shape."""
        return [index for index in range(len(self.inputs)) if index not in self._sources[result]]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        """Evaluate with PyTorch: one tensor or a tuple, each of the arguments' common shape."""
        if len(tensors) != len(self.inputs):
            raise TypeError(f"The program takes {len(self.inputs)} tensors, got {len(tensors)}.")
        values: dict[int, torch.Tensor] = {}
        for index, step in enumerate(self.steps):
            if step.op == "input":
                given = tensors[index]
                values[index] = given if given.dtype == step.dtype else given.to(step.dtype)
            elif step.op == "constant":
                values[index] = torch.scalar_tensor(step.number, dtype=step.dtype, device=tensors[0].device)
            elif step.op == "cast":
                values[index] = values[step.operands[0]].to(step.dtype)
            else:
                values[index] = PRIMITIVES[step.op].eager(*[values[operand] for operand in step.operands])
            for operand in self._last_uses[index]:
                del values[operand]
        outputs = tuple(
            torch.broadcast_tensors(values[result], *tensors)[0].contiguous()
            if len(self._sources[result]) < len(tensors)
            else values[result]
            for result in self.results
        )
        return outputs[0] if len(outputs) == 1 else outputs

    @cached_property
    def _sources(self) -> list[set[int]]:
        """For each step, the arguments that it depends on."""
        sources: list[set[int]] = []
        for index, step in enumerate(self.steps):
            inherited = {source for operand in step.operands for source in sources[operand]}
            sources.append({index} if step.op == "input" else inherited)
        return sources

    @cached_property
    def _last_uses(self) -> list[set[int]]:
        """For each step, the values that can be freed after it."""
        needed = set(self.results)
        last_uses = []
        for step in reversed(self.steps):
            last_uses.append(set(step.operands) - needed)
            needed.update(step.operands)
        return last_uses[::-1]


def format_program(steps: tuple[Step, ...], results: tuple[int, ...]) -> str:
    lines = [
        f"v{index}: {DTYPE_NAMES[step.dtype]} = {step.op}({step.literal or format_names(step.operands)})"
        for index, step in enumerate(steps)
    ]
    return "; ".join([*lines, f"return {format_names(results)}"])


def format_names(values: tuple[int, ...]) -> str:
    return ", ".join(f"v{value}" for value in values)


def _parse_step(line: str, index: int) -> Step:
    match = re.fullmatch(r"v\d+: (\w+) = (\w+)\((.*)\)", line)
    if match is None:
        raise ValueError(f"{line!r} is not a step")
    dtype, op, arguments = DTYPES[match[1]], match[2], match[3]
    if op == "constant":
        return Step(op, dtype, literal=repr(Step(op, dtype, literal=arguments).number))
    operands = _parse_names(arguments, index)
    if len(operands) != _ARITIES[op]:
        raise ValueError(f"{op} takes {_ARITIES[op]} operands")
    return Step(op, dtype, operands)


def _parse_names(text: str, defined: int) -> tuple[int, ...]:
    values = tuple(int(digits) for digits in re.findall(r"v(\d+)", text))
    if any(value >= defined for value in values):
        raise ValueError(f"{text} is used before it is defined")
    return values
