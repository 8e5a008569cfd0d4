"""The one kernel that only the backward pass needs: back through the activation and the routing weight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilework.runtime.buffer import Buffer


class Inputs(NamedTuple):
    entries: Buffer  # each sorted row's route, or `routes` for padding
    weights: Buffer  # by route
    kept: Buffer  # by route: the activation's arguments, side by side
    upstream: Buffer | None  # by sorted row: the activation's gradient, before the routing weight
    routes: int
    width: int
    pairing: str


class Outputs(NamedTuple):
    """By sorted row, with zeros for padding. One that is None is not wanted."""

    projected: Any  # the gradient of the first product, paired as its weights are
    weights: Any  # the gradient of the routing weight
    activations: Any  # recomputed, and multiplied by the routing weight


@triton.jit
def activation_gradients_kernel(
    inputs: Inputs,
    outputs: Outputs,
    ACTIVATION: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Recompute the activation, and find the gradients of its arguments and of the routing weight.

    The weight's is dot(down @ activations, dy), which equals dot(activations, down.T @ dy). This uses the
    second form, so the forward pass need not save the experts' outputs.
    """
    PARTS: tl.constexpr = 1 if inputs.pairing == "none" else 2
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    routes = tl.load(inputs.entries + rows)
    exists = routes < inputs.routes
    weights = tl.load(inputs.weights + routes, exists, other=0.0).to(tl.float32)
    kept = inputs.kept + routes.to(tl.int64) * (PARTS * inputs.width)

    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, inputs.width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        live = exists & (columns < inputs.width)
        parts: tl.tuple = ()
        for part in tl.static_range(PARTS):
            parts += (tl.load(kept + part * inputs.width + columns, live, other=0.0).to(tl.float32),)
        activations = tl.where(live, ACTIVATION(*parts).to(tl.float32), 0.0)
        if outputs.activations is not None:
            targets = outputs.activations + rows * inputs.width + columns
            tl.store(targets, activations * weights, columns < inputs.width)
        if inputs.upstream is not None:
            sources = inputs.upstream + rows * inputs.width + columns
            upstream = tl.load(sources, live, other=0.0).to(tl.float32)
            products += activations * upstream
            gradients = DERIVATIVE(*(parts + (upstream * weights,)))  # noqa: RUF005
            projected = outputs.projected + rows * (PARTS * inputs.width)
            _store_paired(projected, gradients, live, first, inputs, COLUMNS)
    if inputs.upstream is not None:
        tl.store(outputs.weights + rows, tl.sum(products, 1, keep_dims=True))


@triton.jit
def _store_paired(
    rows: tl.tensor,
    gradients: tl.tuple,
    live: tl.tensor,
    first: tl.tensor,
    inputs: Inputs,
    COLUMNS: tl.constexpr,
) -> None:
    columns = first + tl.arange(0, COLUMNS)[None, :]
    if inputs.pairing == "none":
        tl.store(rows + columns, tl.where(live, gradients, 0.0), columns < inputs.width)
    else:
        gate, up = tl.where(live, gradients[0], 0.0), tl.where(live, gradients[1], 0.0)
        if inputs.pairing == "halves":
            tl.store(rows + columns, gate, columns < inputs.width)
            tl.store(rows + inputs.width + columns, up, columns < inputs.width)
        else:
            pairs = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
            tl.store(rows + pairs, tl.interleave(gate, up), pairs < 2 * inputs.width)
