"""From a Product and its Policy to the arguments that every back end's kernel takes."""

import hashlib
from typing import Any

import torch
import triton.language as tl

from tilework.ops.gemm.common.arguments import Blocks, Extent, Factors, Fusion, Operand, Tiling
from tilework.ops.gemm.common.tensor_maps import is_column_major
from tilework.ops.gemm.policy import EPILOGUES, GemmPolicy
from tilework.ops.gemm.product import BlockScale, Product, Term
from tilework.pointwise.emit import compile_source
from tilework.runtime.buffer import dtype_name
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Varying
from tilework.runtime.sizes import ceil_div
from tilework.tile.table import tile_table

_SLICE_BYTES = 128  # of a row: one cache line, and the span of shared memory's widest swizzle


def packed_product(
    product: Product, policy: GemmPolicy, gpu: Gpu
) -> tuple[dict[str, Any], int, dict[str, str]]:
    """The kernel's arguments, an upper bound on its tiles, and the notes for a printed Plan."""
    extent, tiling = _extent(product, policy), _tiling(product, policy)
    tiles = extent.row_tiles * ceil_div(product.columns, tiling.width)
    rows = f"{product.rows / product.groups:.3g} rows a group" if product.grouped else f"{product.rows} rows"
    notes = {
        "pipeline": f"{policy.pipeline}: {policy.backend.PIPELINES[policy.pipeline]}",
        "epilogue": f"{policy.epilogue}: {EPILOGUES[policy.epilogue]}",
        "tile": f"{policy.tile_m} x {policy.tile_n} x {policy.tile_k}, {policy.stages} stages: for {rows}",
    }
    if product.quantized_out:
        notes["output"] = f"quantised in groups of {tiling.slice_width}"
    if policy.split_k > 1:
        merge = "added atomically" if policy.atomic else "merged in order by the next launch"
        blocks = tiles * policy.split_k
        notes["split-K"] = f"{policy.split_k}: makes {blocks} blocks of {tiles} tiles; {merge}"
    factors, fusion = _factors(product, policy, gpu), _fusion(product, policy)
    return {"factors": factors, "extent": extent, "fusion": fusion, "tiling": tiling}, tiles, notes


def wrapped_store(name: str, signature_and_body: str, **called: Any) -> Any:
    """Wrap a user's store in a generated function that has the signature of the back end's epilogues."""
    label = f"epilogue_{hashlib.sha256((name + signature_and_body).encode()).hexdigest()[:16]}"
    return compile_source(label, f"def {label}{signature_and_body}", **called)


def _factors(product: Product, policy: GemmPolicy, gpu: Gpu) -> Factors:
    group_stride, k_stride, column_stride = product.b.strides
    ragged_block = product.k_block if product.k_block and product.k_block % policy.tile_k else 0
    return Factors(
        a=_whole_operand(product.a),
        b=Operand(product.b, k_stride, column_stride, group_stride if product.grouped else 0, None, None),
        depth=Varying(product.k) if product.ranges else product.k,
        whole_steps=not product.ranges and product.k % policy.tile_k == 0 and not ragged_block,
        a_blocks=_blocks(product.a_blocks, product, policy),
        b_blocks=_blocks(product.b_blocks, product, policy),
        fast_sums=policy.fast_sums,
        b_table=_table(product),
        b_length=product.b.shape[1] // product.planes if product.k_in_element > 1 else None,
        decode=product.decode and product.decode.function,
        codes_in_byte=product.codes_in_byte,
        planes=product.planes,
        widened=product.widened and getattr(tl, dtype_name(product.widened)),
        ragged_block=ragged_block,
        capability=gpu.capability,
        extra_steps=ceil_div(product.extension.k, policy.tile_k) if product.extension else 0,
    )


def _table(product: Product) -> Blocks:
    if product.decode is None or (table := product.decode.table) is None:
        return Blocks()
    group_stride, column_stride, row_stride = table.strides
    strides = row_stride, column_stride, group_stride if product.grouped else 0
    return Blocks(table, *strides, depth=product.decode.group_size, covers_tile=product.decode.one_a_step)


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
    return Blocks(buffer, *strides, None, scale.term.gather, scale.k, scale.columns, covers_tile)


def _extent(product: Product, policy: GemmPolicy) -> Extent:
    rows, tiles = product.rows_in_a, ceil_div(product.rows_in_a, policy.tile_m)
    extent = Extent(Varying(rows), product.columns, Varying(tiles), pairing=product.pairing)
    if product.row_groups is not None:
        groups = Varying(product.groups)
        return extent._replace(row_tiles=Varying(rows), row_groups=product.row_groups, groups=groups)
    if product.grouped:
        table = tile_table(rows, product.groups, policy.tile_m)
        return extent._replace(row_tiles=Varying(table.entries.shape[0]), table=table, routes=product.routes)
    if product.ranges is not None:
        stacked = Varying(tiles * product.ranges.ends.numel)
        return extent._replace(rows=rows, row_tiles=stacked, ranges=product.ranges, has_ranges=True)
    # An access that runs down a column is vectorised only if the compiler knows what divides the row count.
    runs_down = is_column_major(product.a.buffer) or is_column_major(product.out.buffer)
    return extent._replace(rows=rows) if runs_down else extent


def _tiling(product: Product, policy: GemmPolicy) -> Tiling:
    width = policy.tile_n // product.parts
    return Tiling(
        rows=policy.tile_m,
        columns=policy.tile_n,
        depth=policy.tile_k,
        width=width,
        band=policy.band,
        splits=policy.split_k,
        slice_width=slice_width(product, policy),
        accumulator=tl.int32 if product.accumulator_dtype == torch.int32 else tl.float32,
    )


def slice_width(product: Product, policy: GemmPolicy) -> int:
    # A sink works in fp32, and a wider slice would spill.
    itemsize = 4 if product.sink else product.out.buffer.dtype.itemsize
    return min(policy.tile_n // product.parts, _SLICE_BYTES // itemsize)


def _fusion(product: Product, policy: GemmPolicy) -> Fusion:
    per_part = product.scales + product.biases
    operands = [_operand_of_part(term, product, part) for part in range(product.parts) for term in per_part]
    operands += map(operand_of, epilogue_terms(product, policy)[len(operands) :])
    return Fusion(
        out=_whole_operand(product.out),
        operands=tuple(operands),
        kept=_kept(product),
        operand_count=len(operands),
        scales=len(product.scales),
        biases=len(product.biases),
        function=product.function,
        adds=product.accumulate and not policy.adds_atomically,
        atomic=policy.adds_atomically,
        column_major=is_column_major(product.out.buffer),
        keeps=product.kept is not None,
        sink=product.sink,
        has_sink=product.sink is not None,
        **_quantizer(product),
    )


def _quantizer(product: Product) -> dict[str, Any]:
    if (work := product.quantized_out) is None:
        return {}
    narrowed = getattr(tl, dtype_name(work.x.dtype))
    return {"out_scales": _whole_operand(Term(work.scales)), "narrowed": narrowed}


def _kept(product: Product) -> tuple[Operand, ...]:
    if product.kept is None:
        return ()
    whole = _whole_operand(product.kept)
    return tuple(whole._replace(offset=part * product.columns or None) for part in range(product.parts))


def epilogue_terms(product: Product, policy: GemmPolicy) -> list[Term]:
    """The tensors that the epilogue loads, in the order of `Fusion.operands`."""
    adds = product.accumulate and not policy.adds_atomically
    return [*(product.scales + product.biases) * product.parts, *product.operands, *[product.out] * adds]


def operand_of(term: Term) -> Operand:
    """A zero stride becomes None, so that the kernel loads a broadcast axis only once."""
    group_stride, row_stride, column_stride = (stride or None for stride in term.buffer.strides)
    return Operand(term.buffer, row_stride, column_stride, group_stride, None, term.gather)


def _whole_operand(term: Term) -> Operand:
    """Unlike `operand_of`, keep zero strides, so that the addresses always have the tile's full shape."""
    _, row_stride, column_stride = term.buffer.strides
    return Operand(term.buffer, row_stride, column_stride, None, None, term.gather)


def _operand_of_part(term: Term, product: Product, part: int) -> Operand:
    """The gate's or the up projection's columns of a scale or bias."""
    whole = operand_of(term)
    if whole.column_stride is None or product.pairing == "none":
        return whole
    if product.pairing == "halves":
        return whole._replace(offset=part * product.columns * whole.column_stride or None)
    return whole._replace(offset=part * whole.column_stride or None, column_stride=2 * whole.column_stride)
