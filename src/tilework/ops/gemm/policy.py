"""`GemmPolicy`, which holds a product's pipeline, epilogue and tiles, and the interface of a back end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from tilework.ops.gemm.product import Product
from tilework.ops.quant.problem import Quantization
from tilework.runtime.checks import check_choice, check_integer, check_power_of_two, check_type
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch
from tilework.runtime.policy import Policy


class Backend(Protocol):
    """What a back end's module must define."""

    PIPELINES: dict[str, str]  # by name, what a printed Plan says of each
    WIDEST_PROMOTED: int  # the largest tile_n at which it promotes fp8 sums to fp32 without spills
    # For `tilework tune`: pipeline, epilogue, tile_m, tile_n, bytes of K, warps and stages of past winners.
    TRIALS: list[tuple[Any, ...]]

    def why_not(self, product: Product, pipeline: str, gpu: Gpu) -> str | None:
        """The reason why `pipeline` cannot run this product, or None if it can."""

    def tallest(self, product: Product, gpu: Gpu, mean: float) -> int:
        """The greatest tile_m that it would choose for groups of `mean` rows, or 0 for no opinion."""

    def scatters(self, policy: "GemmPolicy") -> bool:
        """Whether it stores scattered rows about as fast as consecutive ones."""

    def quantizes(self, product: Product, policy: "GemmPolicy", work: Quantization) -> bool:
        """Whether its epilogue can do `work`, which quantises the product's result."""

    def extends(self, product: Product, policy: "GemmPolicy", more: Product) -> bool:
        """Whether it can take `more` as the product's `extension`."""

    def choose(self, product: Product, gpu: Gpu, tile_m: int, **settled: Any) -> "GemmPolicy | None":
        """Pick a pipeline and tiles, given the `settled` fields. None defers to the next back end."""

    def launches(self, product: Product, policy: "GemmPolicy", gpu: Gpu) -> Iterator[Launch]:
        """The launches that compute the product."""

    def check(self, policy: "GemmPolicy", product: Product | None = None, gpu: Gpu | None = None) -> None:
        """Refuse tiles that it has no kernel for."""

    def add_epilogue(self, name: str, store: Any) -> None:
        """Register a user's store function as an epilogue."""


BACKENDS: list[Backend] = []  # in order of preference. `backends.py` fills it
EPILOGUES = {
    "direct": "the whole tile is stored at once",
    "cshuffle": "slices pass through shared memory and leave in the output's own order",
}


@dataclass(frozen=True)
class GemmPolicy(Policy):
    pipeline: str  # "pointer", "swapped", "tma", "hopper" or "hopper-decoding"
    epilogue: str  # "direct" or "cshuffle"
    tile_m: int
    tile_n: int  # columns of b, so twice a gated product's columns of out
    tile_k: int
    warps: int
    stages: int
    band: int = 1  # row tiles that are swept across the columns together, so that they share b in L2
    split_k: int = 1
    atomic: bool = False  # split-K adds into the output in any order, instead of merging in a second launch
    overlap: bool = False  # launch with PDL, to start while the previous kernel drains
    fast_sums: bool = False  # leave fp8 sums in the tensor cores, where long ones of one sign come out low

    def check(self) -> None:
        check_choice("pipeline", self.pipeline, [name for each in BACKENDS[::-1] for name in each.PIPELINES])
        check_choice("epilogue", self.epilogue, tuple(EPILOGUES))
        if (self.pipeline, self.tile_m) != ("hopper-decoding", 144):
            check_power_of_two(
                "tile_m", self.tile_m, 8 if self.pipeline in ("swapped", "hopper-decoding") else 16, 256
            )
        check_power_of_two("tile_n", self.tile_n, 16, 256)
        check_power_of_two("tile_k", self.tile_k, 16, 1024)
        check_power_of_two("warps", self.warps, 1, 16)
        check_integer("stages", self.stages, 1, 16)
        check_integer("band", self.band, 1, 1024)
        check_integer("split_k", self.split_k, 1, 256)
        for name in ("atomic", "overlap", "fast_sums"):
            check_type(name, getattr(self, name), bool)
        if self.adds_atomically and self.epilogue not in ("direct", "cshuffle"):
            raise ValueError("atomic=True needs a stock epilogue, since another would store and not add.")
        self.backend.check(self)

    @property
    def backend(self) -> Backend:
        return next(each for each in BACKENDS if self.pipeline in each.PIPELINES)

    @property
    def scatters(self) -> bool:
        return self.backend.scatters(self)

    @property
    def adds_atomically(self) -> bool:
        return self.atomic and self.split_k > 1

    @property
    def allows_in_place(self) -> bool:
        return not self.adds_atomically

    def check_against(self, product: Product, gpu: Gpu) -> None:
        if reason := self.backend.why_not(product, self.pipeline, gpu):
            raise ValueError(f"policy asks for the {self.pipeline} pipeline, but {reason}; use 'pointer'.")
        if self.adds_atomically and (product.biases or not product.is_linear):
            raise ValueError(
                "policy asks for atomic split-K, but the epilogue is not linear in the accumulator, "
                "so it cannot be applied to each partial sum; use atomic=False."
            )
        if self.split_k > 1 and (product.ranges or product.sink):
            raise ValueError("policy asks for split-K, which the layer's gradients lack; use split_k=1.")
        if self.overlap and not gpu.overlaps_launches:
            raise ValueError(f"policy asks for overlap, which {gpu.name} lacks; use overlap=False.")
        self.backend.check(self, product, gpu)
        if product.stage_bytes(self.tile_m, self.tile_n, self.tile_k) > gpu.shared_bytes:
            raise ValueError(
                f"One stage of policy's tiles exceeds the shared memory of {gpu.name}; shrink them."
            )
