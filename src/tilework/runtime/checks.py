"""Checks of arguments. Each message names the argument, what was given and what would work."""

from collections.abc import Collection, Sequence

import torch

from tilework.runtime.buffer import Buffer, dtype_name

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8S = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INDICES)
# Under torch.compile a number may be symbolic.
_NUMBERS: dict[type, tuple[type, ...]] = {int: (int, torch.SymInt), float: (float, int, torch.SymFloat)}


def check_type(name: str, value: object, expected: type, *, optional: bool = False) -> None:
    if type(value) is expected or (value is None and optional):
        return
    kinds = _NUMBERS.get(expected, expected)
    if not isinstance(value, kinds) or (isinstance(value, bool) and expected is not bool):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass {_article(expected.__name__)}.")


def check_dtype(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} is {dtype_name(dtype)}; use {_either([dtype_name(d) for d in allowed])}.")


def check_shape(name: str, tensor: Buffer | torch.Tensor, expected: Sequence[int | str]) -> None:
    """A string in `expected` names an axis that may have any size."""
    shape = tensor.shape
    if len(shape) == len(expected):
        for axis, wanted in enumerate(expected):
            if type(wanted) is not str and shape[axis] != wanted:
                break
        else:
            return
    raise ValueError(f"{name} has shape {list(shape)}; it must be [{', '.join(map(str, expected))}].")


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and not any(size != 1 and size != wanted for size, wanted in pairs)


def check_separate_elements(output: Buffer) -> None:
    if output.overlaps_itself():
        raise ValueError(
            f"{output.name} is broadcast or unfolded, so its elements share memory; pass a real tensor."
        )


def check_range(name: str, value: int, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value}; it must be from {lowest} to {highest}.")


def check_integer(name: str, value: int, lowest: int, highest: int) -> None:
    check_type(name, value, int)
    check_range(name, value, lowest, highest)


def check_power_of_two(name: str, value: int, lowest: int, highest: int) -> None:
    check_type(name, value, int)
    if not lowest <= value <= highest or value & (value - 1):
        raise ValueError(f"{name} is {value}; it must be a power of two from {lowest} to {highest}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use {_either([repr(choice) for choice in choices])}.")


def _either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def _article(noun: str) -> str:
    return f"an {noun}" if noun[0].lower() in "aeiou" else f"a {noun}"
