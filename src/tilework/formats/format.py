"""A weight as operators take it, and what its format must answer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tilework.runtime.buffer import Buffer
from tilework.runtime.gpu import Gpu
from tilework.runtime.records import Described


class Packed(NamedTuple):
    """A weight [..., outputs, inputs], as a `tw.Weight` describes it. One in floats has only `codes`."""

    codes: Described
    scale: Described | None = None
    zero: Described | None = None
    global_scale: Described | None = None
    format: str = "float"
    group_size: int | None = None
    inputs: torch.dtype | None = None

    @property
    def kind(self) -> "Format":
        return FORMATS[self.format]

    @property
    def is_quantized(self) -> bool:
        return self.format != "float"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape(self)

    @property
    def scaling(self) -> "Scaling | None":
        return self.kind.scaling(self)

    @property
    def inputs_in_group(self) -> int | None:
        """None if no scale changes along a row."""
        size = self.group_size or (self.scaling and self.scaling.group_size)
        return size if size and size < self.shape[-1] else None

    @property
    def tensors(self) -> tuple[Described | None, ...]:
        """All have the weight's leading dimensions."""
        return self.codes, self.scale, self.zero, self.global_scale

    @property
    def settings(self) -> tuple[str, int | None, torch.dtype | None]:
        return self.format, self.group_size, self.inputs

    def map(self, function: Callable[[Described], Described]) -> "Packed":
        parts = [None if each is None else function(each) for each in self.tensors]
        return Packed._make([*parts, *self.settings])

    def select(self, index: Any) -> "Packed":
        return self.map(lambda each: each[index])

    def stacked(self) -> "Packed":
        """As a stack of one."""
        return self.map(lambda each: each.unsqueeze(0))


class Scaling(NamedTuple):
    """Scales that multiply sums of products, so that a kernel's decoder need not apply them."""

    scale: Described  # [..., blocks of outputs, groups of inputs]
    group_size: int | None  # None if each output has one scale, which can then wait for the epilogue
    outputs: int  # in a block


class Fragments(NamedTuple):
    """A faster way to decode on Hopper, straight into the registers that wgmma reads.

    `decode(words, byte, entries, dtype)` is elementwise PTX. The weights of one register, two or in fp8 four,
    get the same uint32 of `words`. Its low 16 bits are their codes; or, if those are one byte, `byte` says
    which. `prepare(values, dtype)` turns a step of the Decoding's table, [outputs, groups], into a tuple of
    the 16-bit `entries` and, for fp8, a scale [outputs, 1] for the step's sum.
    """

    decode: Any
    prepare: Any
    factor: float = 1  # the weights come out too small by this power of two
    careful: Any = None  # replaces `decode` in a step where the table holds a value above `largest`
    largest: int = 0


class Decoding(NamedTuple):
    """How a kernel turns a tile of codes into weights that it can multiply.

    `function(codes, entries, dtype, compute capability)` is a device function. Whole bytes it decodes in
    place. Codes that share a byte it gets as [outputs, bytes], and codes in planes as three tiles
    [outputs, words]. It gives both as [outputs, inputs].
    """

    function: Any
    codes_in_byte: int = 1
    table: Buffer | None = None  # [..., outputs, groups]. The step's share is `entries`, which is else None
    group_size: int = 0
    one_a_step: bool = False  # no step spans two groups, since `Scaling` has the same ones
    # If a row is three planes, each with a word for every four inputs: how many inputs are not padding.
    inputs_in_planes: int | None = None
    fragments: tuple[tuple[torch.dtype, Fragments], ...] = ()  # by the activations' dtype


class Scheme(NamedTuple):
    """A way to quantise that has a name, in every function and command."""

    format: str
    inputs: torch.dtype | None = None
    block: int | None = None  # the side of a square of weights that shares a scale

    @property
    def takes_statistics(self) -> bool:
        """Smoothing moves outliers into the weights, which have room for them only in 8 bits."""
        kind = FORMATS[self.format]
        return kind.weighs_errors or (self.inputs is not None and kind.gains_by_smoothing)

    def on(self, gpu: Gpu | None) -> "Scheme":
        """With the variant of fp8 that this GPU's tensor cores multiply."""
        return (
            self._replace(inputs=gpu.fp8) if gpu and gpu.fp8 and self.inputs == torch.float8_e4m3fn else self
        )


class Format:
    name: str
    dtypes: tuple[torch.dtype, ...] = ()  # that quantised inputs may have
    schemes: Mapping[str, Scheme] = {}
    extras: tuple[str, ...] = ()  # which of `zero` and `global_scale` it may have
    gains_by_smoothing = False
    weighs_errors = False  # whether `round` uses `importance`

    def held(self, weight: Packed) -> Packed:
        """A caller's parts in the one form that a Weight holds, before they are checked."""
        return weight

    def check(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        """Refuse parts that disagree. `name_of` gives the caller's name for a field of the weight."""
        raise NotImplementedError

    def refuse_other_parts(self, weight: Packed, name_of: Callable[[str], str]) -> None:
        for role in ("zero", "global_scale"):
            if role not in self.extras and getattr(weight, role) is not None:
                raise ValueError(f"{name_of(role)} is given, but {self.name} has none; leave it out.")

    def check_values(self, weight: Packed) -> None:
        """Unlike `check`, this reads the tensors, so it runs only when a Weight is made."""
        for name in ("scale", "global_scale"):
            if (scale := getattr(weight, name)) is not None and not scale.float().isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity; every scale must be finite.")

    def round(
        self, weight: torch.Tensor, scheme: Scheme, group_size: int | None, zero_point: bool, importance: Any
    ) -> Packed:
        """From a finite float32 matrix. Any `importance` weighs each input's squared error."""
        raise NotImplementedError

    def decode(self, weight: Packed, dtype: torch.dtype, outputs: slice) -> torch.Tensor:
        """Those outputs' weights, in PyTorch."""
        raise NotImplementedError

    def some_inputs(self, weight: Packed, start: int, stop: int) -> Packed:
        """`start` is even, and begins a group unless a row is only one."""
        in_element, size = weight.shape[-1] // weight.codes.shape[-1], weight.inputs_in_group
        groups = slice(start // size, -(-stop // size)) if size else slice(None)
        scale, zero = (None if each is None else each[..., groups] for each in (weight.scale, weight.zero))
        return weight._replace(
            codes=weight.codes[..., start // in_element : stop // in_element], scale=scale, zero=zero
        )

    def for_kernel(self, weight: Packed) -> tuple[Buffer, Decoding | None]:
        """The codes as a kernel loads them, and their Decoding unless the tensor cores take them so."""
        return weight.codes, None

    def shape(self, weight: Packed) -> tuple[int, ...]:
        return weight.codes.shape

    def scaling(self, weight: Packed) -> Scaling | None:
        return None


FORMATS: dict[str, Format] = {}  # the package fills it
