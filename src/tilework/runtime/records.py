"""A Problem's fields may be records, nested freely. PyTorch's operators take only flat arguments.

A record is a NamedTuple whose first field is never None. That field goes by the record's own name, so the
leaves of `experts` are named as users know them: `experts.gate_up`, `experts.gate_up_scale`, and so on.

An operator can have only 64 arguments, so a record that ends in three settings sends them as one string.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, get_args, get_type_hints

import torch

from tilework.runtime.buffer import Buffer

Described = Any  # a record's tensor: a Tensor in a call, and a Buffer in a Problem

_SCHEMA_TYPES: dict[Any, str] = {
    **{Buffer: "Tensor", Buffer | None: "Tensor?", Described: "Tensor", Described | None: "Tensor?"},
    **{tuple[Buffer, ...]: "Tensor[]", tuple[int, ...]: "int[]", int: "int", int | None: "int?"},
    **{torch.dtype: "ScalarType", torch.dtype | None: "ScalarType?"},
    **{float: "float", bool: "bool", str: "str"},
}

# How a setting is read back from its text. Only a record's last may hold a "|".
_READERS: dict[Any, Callable[[str], Any]] = {
    str: str,
    bool: "True".__eq__,
    int | None: lambda text: None if text == "None" else int(text),
    torch.dtype | None: lambda text: getattr(torch, text.removeprefix("torch."), None),
}
_FEWEST_JOINED = 3

# How each kind of leaf is described, as a line of `Fields.described`.
_DESCRIPTIONS = {
    "Tensor": "if {v} is not None: tensors[{name}] = {v}; {v} = layout({v})",
    "Tensor[]": "{v} = listed({name}, {v}, tensors, layout) if {v} else ()",
    "int[]": "{v} = tuple({v})",
}


class Fields:
    """Those of a Problem, from `out` on. Two functions run on every call, so they are written out for each
    Problem, which takes a third of a loop's time. Their text holds only numbered names.

    `flattened(arguments)` gives the leaves of the fields after `out`.

    `described(out, leaves, tensors, layout)` gives all that a Plan depends on, cheap to hash: the same leaves
    with `layout(tensor)` for each tensor. The tensors go into `tensors`, by name.
    """

    def __init__(self, problem: type) -> None:
        self.names = [field.name for field in dataclasses.fields(problem)]
        self.leaves: list[tuple[str, str]] = []  # each one's name, and its type in an operator's schema
        # Outer before inner: each one's first leaf, its class, and the types of its joined settings.
        self._records: list[tuple[int, Any, tuple[Any, ...]]] = []
        self._unpacking: list[str] = []
        annotations = get_type_hints(problem)
        _, *own = [self._add(name, annotations[name], problem.__name__) for name in self.names]
        rest = "".join(f"v{place}, " for place in range(1, len(self.leaves)))
        lines = [f"[{', '.join(own)}] = arguments", *self._unpacking[::-1], f"return ({rest})"]
        self.flattened = self._function("arguments", lines)
        lines = [
            _DESCRIPTIONS.get(kind.rstrip("?"), "").format(v=f"v{place}", name=f"names[{place}]")
            for place, (_, kind) in enumerate(self.leaves)
        ]
        lines = [f"[{rest}] = leaves", *lines, f"return v0, {rest}"]
        self.described = self._function("v0, leaves, tensors, layout", lines)

    def _function(self, parameters: str, lines: list[str]) -> Any:
        scope = {"__name__": __name__, "names": [name for name, _ in self.leaves], "listed": _listed}
        exec("\n    ".join([f"def function({parameters}):", *lines]), scope)
        return scope["function"]

    def _add(self, name: str, annotation: Any, owner: str, nested: bool = False) -> str:
        """Returns its variable in `flattened`. A record shares that of its first leaf."""
        variable = f"v{len(self.leaves)}"
        kind, *_ = get_args(annotation) or (annotation,)
        if hasattr(kind, "_fields"):
            hints = list(get_type_hints(kind).items())
            last = tuple(itertools.takewhile(_READERS.__contains__, (inner for _, inner in hints[:0:-1])))[
                ::-1
            ]
            joined = last if len(last) >= _FEWEST_JOINED else ()
            self._records.append((len(self.leaves), kind, joined))
            own = hints[: len(hints) - len(joined)] + [("settings", str)] * bool(joined)
            parts = [
                self._add(f"{name}{'_' if nested else '.'}{field}" if place else name, inner, owner, True)
                for place, (field, inner) in enumerate(own)
            ]
            if joined:
                settings = [f"s{place}" for place in range(len(joined))]
                text, parts = parts[-1], parts[:-1] + settings
                spelled = "|".join(f"{{{each}}}" for each in settings)
                self._unpacking.append(f"{text} = None if {variable} is None else f'{spelled}'")
            absent = (None,) * len(parts)
            self._unpacking.append(f"[{', '.join(parts)}] = {absent} if {variable} is None else {variable}")
        elif annotation in _SCHEMA_TYPES:
            schema = _SCHEMA_TYPES[annotation]
            # A record may be absent, and then all its leaves are None.
            self.leaves.append((name, schema.rstrip("?") + "?" if nested else schema))
        else:
            raise TypeError(
                f"{owner}.{name} is annotated {annotation!r}; "
                "use Buffer, Buffer | None, tuple[Buffer, ...], int, float, bool, str or torch.dtype."
            )
        return variable

    def nested(self, leaves: Sequence[Any]) -> list[Any]:
        values = list(leaves)
        for place, kind, joined in self._records[::-1]:
            parts = slice(place, place + len(kind._fields) - len(joined) + bool(joined))
            if (fields := values[parts])[0] is not None and joined:
                fields[-1:] = _settings(fields[-1], joined)
            values[parts] = [None if fields[0] is None else kind._make(fields)]
        return values

    def arguments(self, leaves: Sequence[Any]) -> dict[str, Any]:
        """By name, from the leaves of all fields but `out`."""
        return dict(zip(self.names[1:], self.nested(((), *leaves))[1:], strict=True))


@functools.lru_cache(1024)
def _settings(text: str, types: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        _READERS[kind](part) for kind, part in zip(types, text.split("|", len(types) - 1), strict=True)
    )


def _listed(name: str, items: Sequence[Any], tensors: dict[str, Any], layout: Any) -> tuple[Any, ...]:
    for place, tensor in enumerate(items):
        tensors[f"{name}[{place}]"] = tensor
    return tuple(map(layout, items))
