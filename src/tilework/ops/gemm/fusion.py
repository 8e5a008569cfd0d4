"""The arithmetic of an epilogue. It makes no tile of its own, so Triton and Gluon kernels both call it."""

import triton
import triton.language as tl

from tilework.ops.gemm.arguments import Extent, Fusion, Operand, Window
from tilework.ops.gemm.partitioner import locate
from tilework.tile.window import alternate_columns, halves


@triton.jit
def unpair(accumulator: tl.tensor, extent: Extent) -> tuple[tl.tensor, ...]:
    """The accumulator's parts: gate and up, or just itself."""
    if extent.pairing == "halves":
        return halves(accumulator)
    elif extent.pairing == "interleaved":
        return alternate_columns(accumulator)
    else:
        return (accumulator,)


@triton.jit
def fetch(fusion: Fusion, window: Window) -> tuple[tl.tensor, ...]:
    """Load the operands. This is apart from `finish` so that an epilogue can do it early."""
    values: tl.tuple = ()
    for place in tl.static_range(fusion.operand_count):
        values += (load_operand(fusion.operands[place], window),)
    return values


@triton.jit
def finish(fusion: Fusion, window: Window, parts: tl.tuple, values: tl.tuple) -> tl.tensor:
    """Scale, bias, apply the function and narrow, once, to the output's type."""
    per_part: tl.constexpr = fusion.scales + fusion.biases
    arguments: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        value = parts[part]
        for place in tl.static_range(fusion.scales):
            value = value.to(tl.float32) * values[part * per_part + place]
        for place in tl.static_range(fusion.scales, per_part):
            value = value.to(tl.float32) + values[part * per_part + place]
        if fusion.keeps:
            pointers = locate(fusion.kept[part], window, window.columns)
            tl.store(pointers, value, window.live_rows & window.live_columns)
        arguments += (value if fusion.function is None else value.to(tl.float32),)
    for place in tl.static_range(len(parts) * per_part, len(values) - (1 if fusion.adds else 0)):
        arguments += (_widened(values[place]),)

    result = arguments[0] if fusion.function is None else fusion.function(*arguments)
    if fusion.adds:
        result += _widened(values[len(values) - 1])
    # A function may ignore its accumulator, and so return less than a tile.
    return tl.where(True, result, parts[0].to(result.dtype)).to(fusion.out.pointer.dtype.element_ty)


@triton.jit
def store(fusion: Fusion, window: Window, result: tl.tensor) -> None:
    pointers = locate(fusion.out, window, window.columns)
    live = window.live_rows & window.live_columns
    if fusion.atomic:
        tl.atomic_add(pointers, result, live, sem="relaxed")
    else:
        tl.store(pointers, result, live)


@triton.jit
def load_operand(operand: Operand, window: Window) -> tl.tensor:
    pointers = locate(operand, window, window.columns)
    if operand.row_stride is None and operand.column_stride is None:
        return tl.load(pointers)
    elif operand.row_stride is None:
        return tl.load(pointers, window.live_columns)
    elif operand.column_stride is None:
        return tl.load(pointers, window.live_rows)
    else:
        return tl.load(pointers, window.live_rows & window.live_columns)


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    """As a traced function takes it."""
    if value.dtype.is_floating():
        return value.to(tl.float32)
    else:
        return value
