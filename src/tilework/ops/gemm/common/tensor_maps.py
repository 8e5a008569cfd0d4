"""Which operands TMA can move, and the views that its descriptors are made of."""

from tilework.ops.gemm.product import Product
from tilework.runtime.buffer import VECTOR_BYTES, Buffer


def is_mappable(view: Buffer) -> bool:
    return view.numel > 0 and view.has_aligned_rows() and all(stride > 0 for stride in view.strides)


def is_column_major(matrices: Buffer) -> bool:
    return matrices.strides[-2] == 1 and matrices.strides[-1] != 1


def b_by_halves(product: Product) -> Buffer:
    """b as [groups, halves, columns, K], so that one box holds both columns of each gated pair."""
    halves = 2 if product.pairing == "halves" else 1
    groups, k, columns = product.b.shape
    group_stride, k_stride, column_stride = product.b.strides
    half_stride = columns // halves * column_stride
    return product.b.view(
        (groups, halves, columns // halves, k),
        (group_stride if groups > 1 else half_stride, half_stride, column_stride, k_stride),
    )


def tma_can_load_b(product: Product) -> bool:
    """Whether TMA can load `b_by_halves`. A box starts on 16 bytes, so each scale block of K must too."""
    starts_aligned = (product.k_block or 0) * product.b.dtype.itemsize % (
        VECTOR_BYTES * product.codes_in_byte
    ) == 0
    return not product.ranges and starts_aligned and is_mappable(b_by_halves(product))


def a_in_memory_order(product: Product) -> Buffer:
    a = product.a.buffer
    return _in_memory_order(a.view((product.rows_in_a, product.k), a.strides[1:]))


def b_in_memory_order(product: Product) -> Buffer:
    view = _in_memory_order(product.b)
    # A single group's stride is never used, but TMA checks it all the same.
    return view if product.groups > 1 else view.view(view.shape, (view.strides[1], *view.strides[1:]))


def mappable_out(product: Product) -> Buffer | None:
    out = product.out.buffer
    view = _in_memory_order(out.view((product.rows, product.columns), out.strides[1:]))
    # TMA writes whole runs of 16 bytes, so a ragged last one would spill into a larger tensor around it.
    whole_vectors = view.shape[1] * view.dtype.itemsize % VECTOR_BYTES == 0
    # A box must also start on 16 bytes, which a group's first row need not do in a column.
    starts_aligned = not (product.grouped and is_column_major(out))
    fits = whole_vectors and starts_aligned and is_mappable(view)
    return view if fits and product.out.gather is None and not product.sink else None


def _in_memory_order(matrices: Buffer) -> Buffer:
    return matrices.mT if is_column_major(matrices) else matrices
