"""The Operator of `tilework.extend`. The stock ones skip its checks, which their public functions make."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import torch

from tilework.runtime import operator
from tilework.runtime.buffer import Buffer
from tilework.runtime.checks import check_type
from tilework.runtime.policy import Policy
from tilework.runtime.problem import Problem


class _Parameter(NamedTuple):
    """A Problem's field, in a form that torch.compile can read."""

    name: str
    kind: type
    is_sequence: bool
    is_optional: bool

    @classmethod
    def of(cls, name: str, annotation: Any) -> "_Parameter":
        kind, *_ = get_args(annotation) or (annotation,)
        origin = get_origin(annotation)
        return cls(
            name, torch.Tensor if kind is Buffer else kind, origin is tuple, origin not in (tuple, None)
        )

    def check(self, value: object) -> None:
        if not self.is_sequence:
            check_type(self.name, value, self.kind, optional=self.is_optional)
        elif isinstance(value, list | tuple):
            for place, each in enumerate(value):
                check_type(f"{self.name}[{place}]", each, self.kind)
        else:
            raise TypeError(f"{self.name} is of type {type(value).__name__}; pass a tuple or a list.")


class Operator(operator.Operator):
    """Registers `space::name`, which returns new tensors, and `space::name_into`, which fills `out`.

    `choose(problem, gpu)` gives the default Policy and `launches(problem, policy, gpu)` what to launch.
    `twin(out, **arguments)` fills `out` on the CPU. Without `gradients`, a backward pass raises.
    A call takes the Problem's fields, by position or by name, and returns a list of the results.
    """

    def _read_fields(self, problem: type[Problem]) -> None:
        super()._read_fields(problem)
        annotations, fields = get_type_hints(problem), dataclasses.fields(problem)
        self._parameters = [_Parameter.of(field.name, annotations[field.name]) for field in fields]
        self._defaults = {
            each.name: each.default for each in fields if each.default is not dataclasses.MISSING
        }

    def __call__(
        self, *arguments: Any, policy: Policy | None = None, out: operator.Tensors = (), **named: Any
    ) -> operator.Tensors:
        values = self._in_order(arguments, named)
        for parameter, value in zip(self._parameters, (out, *values), strict=True):
            parameter.check(value)
        return super().__call__(*values, policy=policy, out=out)

    def _in_order(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        takes = f"{self.name} takes {', '.join(self._names)}"
        if len(arguments) > len(self._names):
            raise TypeError(f"{len(arguments)} arguments are given; {takes}.")
        rest, known = self._names[len(arguments) :], {**self._defaults, **named}
        for name in named:
            if name not in rest:
                raise TypeError(f"{name} is {'given twice' if name in self._names else 'unknown'}; {takes}.")
        for name in rest:
            if name not in known:
                raise TypeError(f"{name} is missing; {takes}.")
        return [*arguments, *(known[name] for name in rest)]
