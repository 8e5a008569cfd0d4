"""From a Product and its Policy to launches."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from tilework.ops.gemm.ahead import MOST_PIECES, PIECE
from tilework.ops.gemm.arguments import Ahead, Blocks, Extent, Factors, Fusion, Operand, Tiling
from tilework.ops.gemm.epilogue import EPILOGUES, partial_epilogue
from tilework.ops.gemm.groups import clearing_launches
from tilework.ops.gemm.hopper.epilogue import STORES
from tilework.ops.gemm.hopper.kernel import hopper_kernel
from tilework.ops.gemm.hopper.plan import hopper_arguments
from tilework.ops.gemm.kernel import gemm_kernel
from tilework.ops.gemm.notes import product_notes
from tilework.ops.gemm.pipeline import PIPELINES, merge_pipeline
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import BlockScale, Product, Term
from tilework.ops.gemm.tensor_maps import b_by_halves, is_column_major, mappable_out
from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch, TensorMap, Varying
from tilework.runtime.sizes import ceil_div
from tilework.tile.table import tile_table

_SLICE_BYTES = 128  # of a row: one cache line, and the span of shared memory's widest swizzle


def product_launches(product: Product, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    if product.rows == 0 or product.columns == 0:
        return
    policy.check_against(product, gpu)
    policy = replace(policy, tile_k=min(policy.tile_k, product.scaled_depth or policy.tile_k))
    extent, tiling = _extent(product, policy), _tiling(product, policy)
    tiles = extent.row_tiles * ceil_div(product.columns, tiling.width)
    arguments: dict[str, Any] = {
        "factors": _factors(product, policy),
        "extent": extent,
        "fusion": _fusion(product, policy),
        "tiling": tiling,
        "OVERLAP": policy.overlap,
    }
    shared: dict[str, Any] = {"overlap": policy.overlap, "notes": product_notes(product, policy, tiles)}
    if policy.pipeline == "hopper":
        out_view = mappable_out(product) if policy.epilogue == "cshuffle" else None
        arguments |= hopper_arguments(
            product, tiling, policy.stages, _epilogue_terms(product, policy), out_view
        )
        arguments["STORE"] = STORES[policy.epilogue]
        yield Launch(product.name, hopper_kernel, min(tiles, gpu.processors), arguments, **shared)
        return

    arguments |= {
        "ahead": _ahead(product, tiling),
        "b_map": _b_map(product, policy),
        "out_map": _out_map(product, policy, gpu, tiling),
        "PIPELINE": PIPELINES[policy.pipeline],
        "EPILOGUE": EPILOGUES[policy.epilogue],
    }
    blocks = tiles * policy.split_k
    whole = Launch(product.name, gemm_kernel, blocks, arguments, policy.warps, policy.stages, **shared)
    if policy.adds_atomically and not product.accumulate:
        yield from clearing_launches(product, gpu)
    yield from [whole] if policy.split_k == 1 or policy.atomic else _split_and_merge(whole, product)


def _split_and_merge(whole: Launch, product: Product) -> Iterator[Launch]:
    tiling = whole.arguments["tiling"]
    shape = (tiling.splits, product.rows, ceil_div(product.columns, tiling.width) * tiling.columns)
    buffer = Buffer.dense(f"partial sums of {product.name}", shape, product.accumulator_dtype)
    partials = _operand(Term(buffer))
    keep = {"fusion": Fusion(partials), "out_map": None, "EPILOGUE": partial_epilogue}
    notes = {**whole.notes, "epilogue": "partial: the accumulator is kept as it is"}
    yield replace(whole, arguments={**whole.arguments, **keep}, notes=notes)
    merge = {
        "factors": Factors(partials, partials, tiling.splits, True),
        "ahead": None,
        "b_map": None,
        "tiling": tiling._replace(splits=1),
        "PIPELINE": merge_pipeline,
    }
    yield replace(
        whole,
        name=f"merge {product.name}",
        blocks=whole.blocks // tiling.splits,
        arguments={**whole.arguments, **merge},
        stages=1,
        notes={"epilogue": whole.notes["epilogue"]},
    )


def _factors(product: Product, policy: GemmPolicy) -> Factors:
    group_stride, depth_stride, column_stride = product.b.strides
    return Factors(
        a=_whole_operand(product.a),
        b=Operand(product.b, depth_stride, column_stride, group_stride if product.grouped else 0, None, None),
        depth=product.depth,
        whole_steps=product.depth % policy.tile_k == 0,
        a_blocks=_blocks(product.a_blocks, product, policy),
        b_blocks=_blocks(product.b_blocks, product, policy),
        fast_sums=policy.fast_sums,
    )


def _blocks(scale: BlockScale | None, product: Product, policy: GemmPolicy) -> Blocks:
    if scale is None:
        return Blocks()
    buffer, width = scale.term.buffer, policy.tile_n // product.parts
    group_stride, row_stride, column_stride = buffer.strides
    if product.pairing == "halves":
        covers_tile = scale.columns >= width and product.columns % width == 0
    else:
        covers_tile = scale.columns >= policy.tile_n
    strides = (row_stride, column_stride, group_stride if buffer.shape[0] > 1 else 0)
    return Blocks(buffer, *strides, None, scale.term.gather, scale.depth, scale.columns, covers_tile)


def _extent(product: Product, policy: GemmPolicy) -> Extent:
    if product.row_groups is not None:
        rows, groups = Varying(product.rows), Varying(product.groups)
        return Extent(rows, product.columns, rows, None, None, product.row_groups, groups, product.pairing)
    table = tile_table(product.rows, product.groups, policy.tile_m) if product.grouped else None
    row_tiles = table.entries.shape[0] if table else ceil_div(product.rows, policy.tile_m)
    # Vectors that run down a column can be whole only if the compiler knows what divides the row count.
    runs_down = is_column_major(product.a.buffer) or is_column_major(product.out.buffer)
    count = product.rows if runs_down and not table else Varying(product.rows)
    return Extent(
        count, product.columns, Varying(row_tiles), table, product.routes, None, None, product.pairing
    )


def _ahead(product: Product, tiling: Tiling) -> Ahead | None:
    if product.upcoming is None:
        return None
    stack, in_group = (
        product.upcoming.stack,
        abs(product.upcoming.bytes_in_group) // PIECE.value * PIECE.value,
    )
    pieces = min(
        ceil_div(in_group // PIECE.value, ceil_div(product.columns, tiling.width)), MOST_PIECES.value
    )
    stride = stack.strides[0] * stack.dtype.itemsize
    return Ahead(
        stack,
        Varying(stride),
        Varying(in_group),
        Varying(pieces * PIECE.value),
        product.upcoming.bytes_in_group < 0,
    )


def _tiling(product: Product, policy: GemmPolicy) -> Tiling:
    width = policy.tile_n // product.parts
    return Tiling(
        rows=policy.tile_m,
        columns=policy.tile_n,
        depth=policy.tile_k,
        width=width,
        band=policy.band,
        splits=policy.split_k,
        slice_width=min(width, _SLICE_BYTES // product.out.buffer.dtype.itemsize),
        accumulator=tl.int32 if product.accumulator_dtype == torch.int32 else tl.float32,
    )


def _fusion(product: Product, policy: GemmPolicy) -> Fusion:
    terms = _epilogue_terms(product, policy)
    per_part = len(product.scales) + len(product.biases)
    operands = [
        _operand_of_part(term, product, place // per_part)
        if place < product.parts * per_part
        else _operand(term)
        for place, term in enumerate(terms)
    ]
    return Fusion(
        out=_whole_operand(product.out),
        operands=tuple(operands),
        operand_count=len(operands),
        scales=len(product.scales),
        biases=len(product.biases),
        function=product.function,
        adds=product.accumulate and not policy.adds_atomically,
        atomic=policy.adds_atomically,
        column_major=is_column_major(product.out.buffer),
    )


def _epilogue_terms(product: Product, policy: GemmPolicy) -> list[Term]:
    """In the order of `Fusion.operands`."""
    adds = product.accumulate and not policy.adds_atomically
    return [*(product.scales + product.biases) * product.parts, *product.operands, *[product.out] * adds]


def _operand(term: Term) -> Operand:
    group_stride, row_stride, column_stride = (stride or None for stride in term.buffer.strides)
    return Operand(term.buffer, row_stride, column_stride, group_stride, None, term.gather)


def _whole_operand(term: Term) -> Operand:
    """One whose addresses must fill a tile, even where a stride is zero."""
    _, row_stride, column_stride = term.buffer.strides
    return Operand(term.buffer, row_stride, column_stride, None, None, term.gather)


def _operand_of_part(term: Term, product: Product, part: int) -> Operand:
    """The gate's or the up projection's columns of a scale or bias."""
    whole = _operand(term)
    if whole.column_stride is None or product.pairing == "none":
        return whole
    if product.pairing == "halves":
        return whole._replace(offset=part * product.columns * whole.column_stride or None)
    return whole._replace(offset=part * whole.column_stride or None, column_stride=2 * whole.column_stride)


def _b_map(product: Product, policy: GemmPolicy) -> TensorMap | None:
    if policy.pipeline != "tma":
        return None
    view = b_by_halves(product)
    halves = view.shape[1]
    return TensorMap(view, (1, halves, policy.tile_n // halves, policy.tile_k))


def _out_map(product: Product, policy: GemmPolicy, gpu: Gpu, tiling: Tiling) -> TensorMap | None:
    view = mappable_out(product)
    # A box cannot stop at the end of a group.
    if view is None or policy.epilogue != "cshuffle" or not gpu.has_tma or product.grouped or policy.atomic:
        return None
    box = (tiling.rows, tiling.slice_width)
    return TensorMap(view, box[::-1] if is_column_major(product.out.buffer) else box)
