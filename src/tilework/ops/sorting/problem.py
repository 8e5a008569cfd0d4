"""What is sorted."""

from dataclasses import dataclass

from tilework.ops.routing.problem import MOST_EXPERTS, MOST_ROUTES
from tilework.runtime.buffer import Buffer
from tilework.runtime.checks import INDICES, check_dtype, check_range, check_shape
from tilework.runtime.sizes import power_of_two


@dataclass(frozen=True)
class Sort:
    """The routes to sort, whichever layout they go to."""

    ids: Buffer  # [tokens, k]
    experts: int
    enabled: Buffer | None = None
    token_limit: Buffer | None = None

    def __post_init__(self) -> None:
        check_shape("ids", self.ids, ("tokens", "k"))
        check_dtype("ids", self.ids.dtype, INDICES)
        check_range("The number of experts", self.experts, 1, MOST_EXPERTS)
        check_range("The number of routes (tokens times k)", self.routes, 0, MOST_ROUTES)

    @property
    def routes(self) -> int:
        return self.ids.numel

    @property
    def bins(self) -> int:
        return power_of_two(max(self.experts, 32))  # a histogram has at least a bin for each lane
