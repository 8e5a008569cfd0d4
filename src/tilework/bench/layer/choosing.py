"""Give a peer the fastest of its settings, cell by cell."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tilework.bench.layer.cases import Layer, Shape
from tilework.bench.trials import quick_microseconds

Run = Callable[[torch.Tensor, torch.Tensor, Any], torch.Tensor]  # of x, logits and a setting

_chosen: dict[Hashable, Any] = {}


def at_its_best(run: Run, settings: Callable[[int], Sequence[Any]], shape: Shape, peer: Hashable) -> Layer:
    """A cell's first call times each of `settings(tokens)`. Layers with the same `peer` share the result."""

    def microseconds(x: torch.Tensor, logits: torch.Tensor, setting: Any) -> float:
        # Rolled logits reach other experts, so that few tokens do not find their weights in L2.
        rolled = [logits.roll(shape.k * step, 1) for step in range(8 if len(x) <= 16 else 1)]
        torch.cuda.empty_cache()  # each graph leaves a pool behind, which a capture cannot reclaim
        run(x, logits, setting)
        return quick_microseconds(lambda: [run(x, each, setting) for each in rolled])

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        cell = (peer, shape, len(x), x.dtype)
        if cell not in _chosen:
            known = settings(len(x))
            _chosen[cell] = min(known, key=lambda each: microseconds(x, logits, each) if known[1:] else 0)
        return run(x, logits, _chosen[cell])

    return layer
