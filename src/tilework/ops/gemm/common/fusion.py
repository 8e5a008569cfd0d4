"""The arithmetic of an epilogue. It creates no tensor, so it needs no layout and Gluon can call it too."""

import triton
import triton.language as tl

from tilework.ops.gemm.common.arguments import Extent, Fusion, Operand, Tiling, Window
from tilework.ops.gemm.common.partitioner import locate
from tilework.tile.window import alternate_columns, column_slices, halves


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
def slices_of_parts(parts: tl.tuple, tiling: Tiling) -> tuple[tuple[tl.tensor, ...], ...]:
    """Cut the parts into column slices. Each item holds one slice's gate and up, or its only part."""
    first = column_slices(parts[0], tiling.slice_width)
    last = column_slices(parts[len(parts) - 1], tiling.slice_width)
    slices: tl.tuple = ()
    for place in tl.static_range(len(first)):
        slices += ((first[place],) if len(parts) == 1 else (first[place], last[place]),)
    return slices


@triton.jit
def fetch(fusion: Fusion, window: Window) -> tuple[tl.tensor, ...]:
    """Load the epilogue's operands. Separate from `finish`, so that the loads can be issued early."""
    values: tl.tuple = ()
    for place in tl.static_range(fusion.operand_count):
        values += (load_operand(fusion.operands[place], window),)
    return values


@triton.jit
def arguments_of(fusion: Fusion, parts: tl.tuple, values: tl.tuple) -> tl.tuple:
    """The function's arguments: each part with its scales and biases, and then the operands."""
    per_part: tl.constexpr = fusion.scales + fusion.biases
    arguments: tl.tuple = ()
    for part in tl.static_range(len(parts)):
        value = parts[part]
        for place in tl.static_range(fusion.scales):
            value = value.to(tl.float32) * values[part * per_part + place]
        for place in tl.static_range(fusion.scales, per_part):
            value = value.to(tl.float32) + values[part * per_part + place]
        arguments += (value if fusion.function is None else value.to(tl.float32),)
    for place in tl.static_range(len(parts) * per_part, len(values) - (1 if fusion.adds else 0)):
        arguments += (_widened(values[place]),)
    return arguments


@triton.jit
def finish(fusion: Fusion, window: Window, parts: tl.tuple, values: tl.tuple) -> tl.tensor:
    """Scale, bias, apply the function and narrow, once, to the output's type."""
    arguments = arguments_of(fusion, parts, values)
    if fusion.keeps:
        for part in tl.static_range(len(parts)):
            keep(fusion.kept[part], window, arguments[part])
    return result_of(fusion, parts, values, arguments)


@triton.jit
def keep(kept: Operand, window: Window, argument: tl.tensor) -> None:
    tl.store(locate(kept, window, window.columns), argument, window.live_rows & window.live_columns)


@triton.jit
def result_of(fusion: Fusion, parts: tl.tuple, values: tl.tuple, arguments: tl.tuple) -> tl.tensor:
    result = arguments[0] if fusion.function is None else fusion.function(*arguments)
    if fusion.adds:
        result += _widened(values[len(values) - 1])
    # Broadcast to the tile's shape, since a function that ignores its accumulator may return less.
    result = tl.where(True, result, parts[0].to(result.dtype))
    if fusion.narrowed is None:
        return result.to(fusion.out.pointer.dtype.element_ty)
    else:
        return result.to(fusion.narrowed.value)


@triton.jit
def output_addresses(fusion: Fusion, window: Window) -> tuple[tl.tensor, tl.tensor]:
    """Where the window's results go, and the mask of those that exist."""
    return locate(fusion.out, window, window.columns), window.live_rows & window.live_columns


@triton.jit
def store(fusion: Fusion, window: Window, result: tl.tensor) -> None:
    pointers, live = output_addresses(fusion, window)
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
    """Floats become fp32, which is what a traced function expects."""
    if value.dtype.is_floating():
        return value.to(tl.float32)
    else:
        return value
