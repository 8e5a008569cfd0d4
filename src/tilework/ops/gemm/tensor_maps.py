"""Which operands the copy engine (TMA) can move, and its descriptors for them."""

from tilework.ops.gemm.product import Product
from tilework.runtime.buffer import Buffer


def is_mappable(view: Buffer) -> bool:
    return view.numel > 0 and view.has_aligned_rows() and all(stride > 0 for stride in view.strides)


def b_by_halves(product: Product) -> Buffer:
    """b as [groups, halves, columns, depth], so that one box holds both columns of each gated pair."""
    halves = 2 if product.pairing == "halves" else 1
    groups, depth, columns = product.b.shape
    group_stride, depth_stride, column_stride = product.b.strides
    half_stride = columns // halves * column_stride
    return product.b.view(
        (groups, halves, columns // halves, depth),
        (group_stride if groups > 1 else half_stride, half_stride, column_stride, depth_stride),
    )


def in_memory_order(rows: int, columns: int, term: Buffer) -> Buffer:
    """A Term's matrix, transposed if it is column-major."""
    view = term.view((rows, columns), term.strides[1:])
    return view if view.strides[1] == 1 else view.mT


def mappable_out(product: Product) -> Buffer | None:
    view = in_memory_order(product.rows, product.columns, product.out.buffer)
    # The copy engine writes whole vectors, so a ragged last one would spill into a larger tensor around it.
    whole_vectors = view.shape[1] * view.dtype.itemsize % 16 == 0
    return view if product.out.gather is None and whole_vectors and is_mappable(view) else None
