"""A hashable summary of everything that a function's behaviour depends on: its code and what it captures.

The bytecode says which names a function reads and which attributes it takes from them. So a method that
uses `self.limit` is summarised by that number, not by the weights beside it, and a summary never keeps
a model alive. An object that is used whole (called, indexed, passed on) is summarised whole.

PyTorch's own code, `math` and `operator` are taken never to change.
"""

import dis
import enum
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from tilework.pointwise.hooks import only_watches
from tilework.pointwise.program import Program
from tilework.runtime import private

_STABLE_PACKAGES = {"torch", "math", "operator", "_operator"}
_PURE_BUILTINS = {
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "getattr", "hasattr", "int"),
    *("isinstance", "len", "list", "map", "max", "min", "pow", "range", "reversed", "round", "slice"),
    *("sorted", "str", "sum", "super", "tuple", "type", "zip"),
}
_ATOMS = {
    *(type(None), type(...), bool, int, str, bytes, range, torch.dtype, torch.device, np.ufunc),
    *(types.MethodDescriptorType, Program, *private.OPERATION_TYPES),
}
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"}
# Methods that cannot affect what an existing object computes.
_IDLE_MEMBERS = {"__init__", "__post_init__", "__repr__", "__setattr__", "__delattr__", "extra_repr"}
_UNBOUND = object()


class _Opaque(Exception):
    """Something could change without the summary showing it."""


def fingerprint(fn: Callable[..., Any]) -> Hashable | None:
    """Equal fingerprints mean equal behaviour. None if `fn` uses what cannot be summarised."""
    summary = _Summary()
    try:
        summary.add(fn)
    except (_Opaque, RecursionError):
        return None
    return tuple(summary.parts)


class _Summary:
    def __init__(self) -> None:
        self.parts: list[object] = []
        # Holding each object keeps its id from being reused by a temporary, such as a bound method.
        self.seen: dict[int, tuple[int, object]] = {}

    def add(self, value: Any) -> None:
        kind = type(value)
        self.parts.append(kind)  # 1, 1.0 and True are equal, but promote differently
        if kind in _ATOMS:
            self.parts.append(value)
        elif kind is float:
            self.parts.append(value.hex())  # tells -0.0 from 0.0, and makes NaN equal itself
        elif id(value) in self.seen:
            self.parts.append(("again", self.seen[id(value)][0]))
        else:
            self.seen[id(value)] = len(self.seen), value
            self._add_compound(value, kind)

    def _add_compound(self, value: Any, kind: type) -> None:
        if kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.MethodType and type(value.__func__) is types.FunctionType:
            self._add_function(value.__func__, value.__self__)
        elif isinstance(value, torch.nn.Module):
            self._add_module(value)
        elif kind in (tuple, list, set, frozenset, torch.Size):
            self.parts.append(len(value))
            for item in value:
                self.add(item)
        elif kind is dict:
            self.add([item for pair in value.items() for item in pair])
        elif kind is types.BuiltinFunctionType:
            self._add_builtin(value)
        elif kind is functools.partial:
            self.add((value.func, value.args, value.keywords))
        elif kind in (staticmethod, classmethod):
            self.add(value.__func__)
        elif kind is property:
            self.add(value.fget)
        elif isinstance(value, np.generic):
            self.parts.append(value.tobytes())
        elif isinstance(value, enum.Enum):
            self.add((value.name, value.value))
        elif isinstance(value, type | types.ModuleType) and _is_stable(value):
            self.parts.append(value)
        elif hasattr(value, "__dict__") and not isinstance(value, type | types.ModuleType | torch.Tensor):
            self.add(vars(value))
            self._add_members(kind)
        else:
            raise _Opaque

    def _add_builtin(self, fn: Any) -> None:
        if fn.__self__ is not None and not isinstance(fn.__self__, types.ModuleType):
            self.add((fn.__name__, fn.__self__))  # a method, such as a dictionary's `get`
        elif _is_stable(fn):
            self.parts.append(fn)
        else:
            raise _Opaque

    def _add_module(self, module: torch.nn.Module) -> None:
        state = vars(module)
        for name in state.keys() - _MODULE_BOOKKEEPING:
            self.parts.append(name)
            self.add(state[name])
        for name in private.MODULE_CONTENTS:
            if state[name]:
                self.add((name, dict(state[name])))
        for handle, hook in private.forward_hooks(module).items():
            self.parts.append(("hook", handle))
            if not only_watches(hook):
                self.add(hook)
        self._add_members(type(module))

    def _add_members(self, kind: type) -> None:
        for base in _changeable_bases(kind):
            for name, member in vars(base).items():
                is_metadata = name.startswith("__") and not callable(member)
                if not is_metadata and name not in _IDLE_MEMBERS:
                    self.parts.append(name)
                    self.add(member)

    def _add_function(self, fn: Any, owner: object = _UNBOUND) -> None:
        reads = _reads(fn.__code__)
        self.parts.append(fn.__code__)
        if fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__:
            self.add((fn.__defaults__, fn.__kwdefaults__, fn.__dict__))
        if owner is not _UNBOUND:
            for path in reads.first_argument:
                self._add_path(owner, path)
        for cell, path in reads.cells:
            try:
                content = fn.__closure__[cell].cell_contents
            except ValueError:  # not assigned yet
                raise _Opaque from None
            self._add_path(content, path)
        if not _in_stable_package(fn.__globals__.get("__name__")):
            if reads.imports:
                raise _Opaque
            for name, path in reads.globals:
                if name in fn.__globals__:
                    self._add_path(fn.__globals__[name], path)
                elif name in _PURE_BUILTINS or name.endswith("Error"):
                    self.parts.append(name)
                else:
                    raise _Opaque

    def _add_path(self, value: Any, path: tuple[str, ...]) -> None:
        for attribute in path:
            if type(value) is types.ModuleType and _in_stable_package(value.__name__):
                self.parts.append(value)
                return
            try:
                value = getattr(value, attribute)
            except AttributeError:  # on a branch that is not taken, perhaps
                self.parts.append(("missing", attribute))
                return
            except Exception:
                raise _Opaque from None
        self.add(value)


@functools.lru_cache(maxsize=1024)
def _in_stable_package(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _STABLE_PACKAGES


def _is_stable(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return _in_stable_package(value.__name__)
    is_pure_builtin = value.__module__ == "builtins" and value.__name__ in _PURE_BUILTINS
    return is_pure_builtin or _in_stable_package(value.__module__)


@functools.lru_cache(maxsize=1024)
def _changeable_bases(kind: type) -> list[type]:
    """The base classes whose members are summarised: all but PyTorch's own modules, which never change."""
    return [
        base
        for base in kind.__mro__
        if base not in (object, types.SimpleNamespace)
        and not (issubclass(base, torch.nn.Module) and _is_stable(base))
    ]


class _Reads(NamedTuple):
    """What a piece of code reads from outside, each with the attributes that it then takes."""

    globals: list[tuple[str, tuple[str, ...]]]
    cells: list[tuple[int, tuple[str, ...]]]
    first_argument: list[tuple[str, ...]]
    imports: bool  # whether it imports, as it runs, something that could change


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> _Reads:
    loads = list(dict.fromkeys(_loads(code)))
    variables = [(name, path) for scope, name, path in loads if scope == "variable"]
    if code.co_argcount == 0 or "__class__" in code.co_freevars:
        first_argument: list[tuple[str, ...]] = [()]  # *args and super() reach it without naming it
    else:
        first_argument = [path for name, path in variables if name == code.co_varnames[0]]
    return _Reads(
        globals=[(name, path) for scope, name, path in loads if scope == "global"],
        cells=[
            (code.co_freevars.index(name), path)
            for name, path in variables
            if name in code.co_freevars and name != "__class__"
        ],
        first_argument=first_argument,
        imports=any(scope == "import" and not _in_stable_package(name) for scope, name, _ in loads),
    )


def _loads(code: types.CodeType) -> list[tuple[str, str, tuple[str, ...]]]:
    """Each load of a name, here or in nested code: `self.a.b` gives ("variable", "self", ("a", "b"))."""
    loads: list[tuple[str, str, tuple[str, ...]]] = []
    extendable = False
    for instruction in dis.get_instructions(code):
        op, argument = instruction.opname, instruction.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD") and extendable:
            scope, name, path = loads.pop()
            loads.append((scope, name, (*path, argument)))
        elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
            loads.append(("global", argument, ()))
            extendable = True
        elif "LOAD_FAST" in op or (op.startswith("LOAD") and op.endswith("DEREF")):
            # From Python 3.13, one instruction can load two variables.
            names = argument if isinstance(argument, tuple) else (argument,)
            loads += [("variable", name, ()) for name in names]
            extendable = True
        elif op != "EXTENDED_ARG":
            extendable = False
            if op == "IMPORT_NAME":
                loads.append(("import", argument, ()))
            elif isinstance(argument, types.CodeType):
                loads += _loads(argument)
    return loads
