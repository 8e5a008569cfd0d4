"""`Product`: one GEMM as the back ends see it, whether from `gemm`, `grouped_gemm` or the layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilework.formats import Decoding, Packed
from tilework.ops.quant.problem import Quantization, groups_in
from tilework.runtime.buffer import Buffer
from tilework.runtime.sizes import ceil_div


@dataclass(frozen=True)
class Term:
    """A tensor [groups, rows, columns], with a stride of zero along any axis that it does not follow."""

    buffer: Buffer
    # Row r of the product is row `routes[r] // gather` of this tensor. With None it is row r.
    gather: int | None = None

    @classmethod
    def of(cls, matrix: Buffer, gather: int | None = None) -> "Term":
        """A matrix that all groups share."""
        return cls(matrix.unsqueeze(0), gather)


@dataclass(frozen=True)
class BlockScale:
    """A scale for each `k` x `columns` block of a factor. The last block along either side may be partial."""

    term: Term  # of a, [1, rows, blocks of K]; of b, [groups, blocks of K, blocks of columns]
    k: int
    columns: int = 1


@dataclass(frozen=True)
class Upcoming:
    """What a later launch will read for the same groups. Blocks prefetch it into L2 as they finish."""

    stack: Buffer  # each group's share is contiguous, and starts on 16 bytes
    bytes_in_group: int  # how much of that share to prefetch


class Ranges(NamedTuple):
    """For wgrad, where groups divide K instead of the rows. a and b then both have K as their slow axis."""

    ends: Buffer  # int32 [groups]: where each group's share of K ends. They ascend
    routes: Buffer | None = None
    # Place p of K is place `routes[p] // gather` in that factor. With None it is place p.
    a_gather: tl.constexpr = None
    b_gather: tl.constexpr = None


@dataclass(frozen=True)
class Product:
    """out = function(a @ decode(b[group]) * scales + biases, *operands)

    A gated product pairs b's columns, and `function` takes each pair as two arguments. Scales and biases
    have a column for each of b's; operands have one for each of out's.
    """

    name: str
    rows: int
    a: Term
    b: Buffer  # [groups, K, columns], or with a column's bytes or words in place of K, if it is packed
    out: Term
    pairing: str = "none"  # or "halves" (gate columns first), or "interleaved"
    scales: tuple[Term, ...] = ()
    biases: tuple[Term, ...] = ()
    function: Callable[..., Any] | None = None  # a device function
    is_linear: bool = True  # whether `function` distributes over a sum of accumulators
    operands: tuple[Term, ...] = ()
    accumulate: bool = False
    grouped: bool = False  # whether a tile table, filled by an earlier launch, assigns rows to groups
    routes: Buffer | None = None
    row_groups: Buffer | None = None  # replaces the table: each row is a tile, in the group named here
    ranges: Ranges | None = None  # out stacks the results of their groups
    # A record of where `function(sink, window, arguments)` stores results of its own. The product is then not
    # gated, and out is never written: it describes the sums.
    sink: Any = None
    upcoming: Upcoming | None = None
    kept: Term | None = None  # where to save the function's arguments, side by side, for a backward pass
    a_blocks: BlockScale | None = None
    b_blocks: BlockScale | None = None
    decode: Decoding | None = None  # from b's codes to a's dtype
    quantization: Quantization | None = None  # the launch that quantises a before this product
    widened: torch.dtype | None = None  # what a's codes become again, to meet a decoded b
    earlier: tuple["Product", ...] = ()  # for the planner to launch first. The last makes the last bias
    extension: "Product | None" = None  # one of the same shape, whose K follows this one's in the same sums
    quantized_out: Quantization | None = None  # the next product's, if this one's epilogue does it

    def times(self, weight: Packed, smooth: Buffer | None = None) -> "Product":
        """This product with `weight` [groups, columns, K] as b, and with its scales and decoding."""
        codes, decode = weight.kind.for_kernel(weight)
        product, scaling = replace(self, b=codes.mT, decode=decode), weight.scaling
        group_size = None if scaling is None else scaling.group_size
        if weight.inputs is not None:
            product = product._quantizing_a(weight.inputs, group_size, smooth)
        if scaling is None:
            return product
        scale = scaling.scale.mT
        if group_size is not None:
            return replace(product, b_blocks=BlockScale(Term(scale), group_size, scaling.outputs))
        return replace(product, scales=(*product.scales, Term(scale.expand(*scale.shape))))

    def _quantizing_a(self, dtype: torch.dtype, group_size: int | None, smooth: Buffer | None) -> "Product":
        a, gather = self.a.buffer, self.a.gather
        rows = self.rows if gather is None else a.shape[1]  # a gathered row is quantised once
        codes = Buffer.dense(f"codes for {self.name}", (1, rows, self.k), dtype)
        groups = groups_in(self.k, group_size)
        scales = Buffer.dense(f"scales for {self.name}", (1, rows, groups), torch.float32)
        x = a.view(a.shape[1:], a.strides[1:])
        work = Quantization(f"quantise for {self.name}", rows, x, smooth, codes, scales, group_size)
        product = replace(
            self, a=Term(codes, gather), quantization=work, widened=a.dtype if self.decode else None
        )
        if group_size is None:
            return replace(product, scales=(Term(scales.view(scales.shape, (0, 1, 0)), gather),))
        return replace(product, a_blocks=BlockScale(Term(scales, gather), group_size))

    def quantizing_out(self, work: Quantization) -> "Product":
        """With the codes of `work` as out, in place of the floats that it would read."""
        return replace(self, out=Term(work.codes), quantized_out=work)

    @property
    def groups(self) -> int:
        return self.b.shape[0]

    @property
    def rows_in_a(self) -> int:
        return self.rows if self.ranges is None else self.rows // self.ranges.ends.numel

    @property
    def k(self) -> int:
        inputs = self.decode.inputs_in_planes if self.decode else None
        return self.b.shape[1] * self.codes_in_byte if inputs is None else inputs

    @property
    def planes(self) -> int:
        """How many runs of a column of b a step loads."""
        return 3 if self.decode and self.decode.inputs_in_planes is not None else 1

    @property
    def k_in_element(self) -> int:
        """How much of K one element of each plane covers."""
        return 4 if self.planes > 1 else self.codes_in_byte

    @property
    def codes_in_byte(self) -> int:
        return self.decode.codes_in_byte if self.decode else 1

    @property
    def parts(self) -> int:
        """How many of b's columns make one of out's."""
        return 1 if self.pairing == "none" else 2

    @property
    def columns(self) -> int:
        """N of out, which is half of b's in a gated product."""
        return self.b.shape[2] // self.parts

    @property
    def dtype(self) -> torch.dtype:
        """What the tensor cores multiply."""
        return self.widened or self.a.buffer.dtype

    @property
    def is_fp8(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize == 1

    @property
    def k_block(self) -> int | None:
        """With block scales, how much of K a sum may cover before it must be scaled."""
        return min((each.k for each in (self.a_blocks, self.b_blocks) if each), default=None)

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.int32 if self.dtype == torch.int8 and not self.k_block else torch.float32

    @property
    def k_bytes(self) -> int:
        """The bytes in one column of b. A packed code counts as a whole element: decoding takes as long."""
        return self.k * self.b.dtype.itemsize

    @property
    def has_few_rows(self) -> bool:
        """Whether few groups need a second 128-row tile, so that reading b bounds the time."""
        return self.grouped and self.rows < 144 * self.groups

    @property
    def is_half_empty(self) -> bool:
        """Whether most groups fill only about half of a 128-row tile."""
        return self.grouped and self.rows <= 80 * self.groups

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return ceil_div(self.rows, tile_m) * ceil_div(self.b.shape[2], tile_n)

    def stage_bytes(self, tile_m: int, tile_n: int, tile_k: int) -> int:
        of_b = tile_n * tile_k * self.b.dtype.itemsize
        return tile_m * tile_k * self.dtype.itemsize + (of_b * 3 // 4 if self.planes > 1 else of_b)
