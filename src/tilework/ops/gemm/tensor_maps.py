"""Which operands the copy engine (TMA) can move, and the views that its descriptors are made of."""

from tilework.ops.gemm.product import Product
from tilework.runtime.buffer import VECTOR_BYTES, Buffer


def is_mappable(view: Buffer) -> bool:
    return view.numel > 0 and view.has_aligned_rows() and all(stride > 0 for stride in view.strides)


def is_column_major(matrices: Buffer) -> bool:
    return matrices.strides[-2] == 1 and matrices.strides[-1] != 1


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


def a_in_memory_order(product: Product) -> Buffer:
    return _in_memory_order(
        product.a.buffer.view((product.rows_in_a, product.depth), product.a.buffer.strides[1:])
    )


def b_in_memory_order(product: Product) -> Buffer:
    view = _in_memory_order(product.b)
    # A single group's stride is never used, but the copy engine checks it all the same.
    return view if product.groups > 1 else view.view(view.shape, (view.strides[1], *view.strides[1:]))


def mappable_out(product: Product) -> Buffer | None:
    out = product.out.buffer
    view = _in_memory_order(out.view((product.rows, product.columns), out.strides[1:]))
    # The copy engine writes whole vectors, so a ragged last one would spill into a larger tensor around it.
    whole_vectors = view.shape[1] * view.dtype.itemsize % VECTOR_BYTES == 0
    # A box must also start on a vector, which a group's first row need not do in a column.
    starts_aligned = not (product.grouped and is_column_major(out))
    fits = product.out.gather is None and whole_vectors and starts_aligned and is_mappable(view)
    return view if fits else None


def _in_memory_order(matrices: Buffer) -> Buffer:
    return matrices.mT if is_column_major(matrices) else matrices
