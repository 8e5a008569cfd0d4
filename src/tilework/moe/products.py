"""The layer's products: two for all routed experts together, and two for each shared one."""

from dataclasses import replace
from typing import Any

import torch

from tilework.moe.factors import converted
from tilework.moe.kernel import weighted
from tilework.moe.low_rank import Adapter
from tilework.moe.problem import LayerProblem
from tilework.moe.weights import ExpertWeights, Projection
from tilework.ops.gemm.product import Product, Term, Upcoming
from tilework.ops.sorting.plan import sorted_routes
from tilework.pointwise import Program, device_function
from tilework.pointwise.builder import Builder, Value
from tilework.runtime.buffer import VECTOR_BYTES, Buffer


def gate_up_product(problem: LayerProblem, is_sorted: bool = True, read_ahead: int = 0) -> Product:
    """The first GEMM. It gathers each route's token as it loads, and its epilogue is the activation."""
    sort, experts = problem.sort, problem.experts
    # With smoothing by expert, each route has codes of its own, which are written in sorted order.
    tokens = Term.of(problem.x, None if experts.gate_up.smooths_by_expert else max(sort.ids.shape[1], 1))
    if experts.gate_up.order is not None:
        tokens = Term.of(reordered_tokens(problem))
    dense = _gate_up("gate and up", experts, sort.routes, tokens, _activations(problem))
    dense = _adapted(dense, _lora(problem, experts.gate_up), Term.of(problem.x, max(sort.ids.shape[1], 1)))
    kept = Term.of(problem.kept[0], gather=1) if experts.derivative else None
    return replace(_by_experts(dense, problem, is_sorted), upcoming=_upcoming(problem, read_ahead), kept=kept)


def down_product(problem: LayerProblem, is_sorted: bool = True, scatter: bool = True) -> Product:
    """The second GEMM, times the routing weight. Rows are stored by route if `scatter`, or else sorted."""
    routes = problem.sort.routes
    out = Term.of(weighted_routes(problem), gather=1 if scatter else None)
    dense = _down("down", problem.experts, routes, _activations(problem), out)
    dense = _adapted(dense, _lora(problem, problem.experts.down), _activations(problem), out)
    weights = Term.of(problem.route_weights.view((routes, 1), (1, 0)), gather=1)
    return replace(_by_experts(dense, problem, is_sorted), function=weighted, operands=(weights,))


def shared_products(problem: LayerProblem) -> list[tuple[Product, Product]]:
    """Every token visits a shared expert, so its products are dense."""
    pairs, tokens, shared = [], problem.tokens, problem.shared
    for place, output in enumerate(shared_outputs(problem)):
        assert shared is not None
        count, _, intermediate = shared.sizes
        expert = shared._replace(gate_up=_one(shared.gate_up, place), down=_one(shared.down, place))
        activations = Term.of(Buffer.dense("shared_activations", (tokens, intermediate), problem.x.dtype))
        gate_up = _gate_up("shared gate and up", expert, tokens, Term.of(problem.x), activations)
        gate_up = _adapted(gate_up, _lora(problem, shared.gate_up, place), Term.of(problem.x))
        if shared.derivative:
            width = problem.kept[1].shape[1]
            by_expert = problem.kept[1].view((count, tokens, width), (width, count * width, 1))
            gate_up = replace(gate_up, kept=Term(by_expert.select(place)))
        down = _down("shared down", expert, tokens, activations, Term.of(output))
        pairs.append((gate_up, _adapted(down, _lora(problem, shared.down, place), activations, down.out)))
    return pairs


def shared_outputs(problem: LayerProblem) -> list[Buffer]:
    places = range(problem.shared.sizes[0] if problem.shared else 0)
    return [Buffer.dense(f"shared_output[{place}]", problem.x.shape, problem.x.dtype) for place in places]


def reordered_tokens(problem: LayerProblem) -> Buffer:
    """Each sorted route's token, with its inputs in its expert's order."""
    return Buffer.dense("reordered_tokens", (problem.sort.routes, problem.x.shape[1]), problem.x.dtype)


def weighted_routes(problem: LayerProblem) -> Buffer:
    return Buffer.dense("weighted_routes", (problem.sort.routes, problem.x.shape[1]), problem.x.dtype)


def _product(name: str, projection: Projection, rows: int, a: Term, out: Term) -> Product:
    weight, bias, smooth, *_ = projection
    biases = () if bias is None else (Term(bias.unsqueeze(1)),)
    unscaled = Product(name, rows, a, weight.codes, out, biases=biases)
    return unscaled.times(weight, smooth and _by_expert(smooth))


def _gate_up(name: str, experts: ExpertWeights, rows: int, a: Term, out: Term) -> Product:
    """The second projection's smoothing is applied here, where each row's expert is at hand."""
    activation, smooth = Program.parse(experts.activation), experts.down.smooth
    return replace(
        _product(name, experts.gate_up, rows, a, out),
        pairing=experts.pairing,
        function=device_function(activation if smooth is None else _times_an_operand(activation)),
        is_linear=False,
        operands=() if smooth is None else (Term(_by_expert(smooth).unsqueeze(1)),),
    )


def _down(name: str, experts: ExpertWeights, rows: int, a: Term, out: Term) -> Product:
    """Without smoothing, which `_gate_up` has applied to its input already."""
    return _product(name, experts.down._replace(smooth=None), rows, a, out)


def _lora(problem: LayerProblem, projection: Projection, expert: int | None = None) -> Adapter | None:
    lora = projection.lora and converted(projection.lora, problem.x.dtype)
    if lora is None or expert is None:
        return lora
    return lora._replace(a=lora.a.select(expert), b=lora.b.select(expert))


def _adapted(product: Product, lora: Adapter | None, inputs: Term, update: Term | None = None) -> Product:
    """Two thin products make an adapter's `update`, which this one adds to its sums as it does a bias.

    The update may lie where the result will, since a block reads each element before it writes it.
    """
    if lora is None:
        return product
    name, rows, dtype = product.name, product.rows, lora.a.dtype
    low = Term.of(Buffer.dense(f"low rank for {name}", (rows, lora.a.shape[1]), dtype))
    update = update or Term.of(Buffer.dense(f"update for {name}", (rows, lora.b.shape[1]), dtype))
    first = Product(f"a of {name}", rows, inputs, lora.a.mT, low, function=times_constant(lora.scale))
    second = Product(f"b of {name}", rows, low, lora.b.mT, update)
    return replace(product, biases=(*product.biases, update), earlier=(first, second))


def _by_experts(product: Product, problem: LayerProblem, is_sorted: bool) -> Product:
    product = replace(
        product, earlier=tuple(_by_experts(each, problem, is_sorted) for each in product.earlier)
    )
    if is_sorted:
        return replace(product, grouped=True, routes=sorted_routes(problem.sort))
    return replace(product, grouped=True, row_groups=problem.sort.ids)


def _one(projection: Projection, expert: int) -> Projection:
    weight, bias, smooth, *_ = projection
    own_smooth = smooth and (smooth.select(expert) if projection.smooths_by_expert else smooth)
    own_bias = bias and bias.select(expert)
    return Projection(weight.map(lambda part: part.select(expert)), own_bias, own_smooth)


def _upcoming(problem: LayerProblem, read_ahead: int) -> Upcoming | None:
    down, _ = problem.experts.down.weight.kind.for_kernel(problem.experts.down.weight)
    (experts, rows, columns), size = down.shape, down.dtype.itemsize
    is_dense = down.strides[1:] in ((columns, 1), (1, rows))
    if not (read_ahead and is_dense and down.aligned and down.strides[0] * size % VECTOR_BYTES == 0):
        return None
    touched = max(min(problem.sort.routes, experts), 1)
    return Upcoming(down, min(read_ahead // touched, rows * columns * size))


def _activations(problem: LayerProblem) -> Term:
    shape = (problem.sort.routes, problem.experts.sizes[2])
    return Term.of(Buffer.dense("activations", shape, problem.x.dtype))


def _by_expert(smooth: Buffer) -> Buffer:
    return smooth.unsqueeze(0) if smooth.ndim == 1 else smooth


def times_constant(scale: float) -> Any:
    """As a device function."""
    builder = Builder((torch.float32,))
    return device_function(Program.parse(builder.finish([(Value(builder, 0) * scale).index])))


def _times_an_operand(program: Program) -> Program:
    builder = Builder((*program.inputs, torch.float32))
    *inputs, factor = (Value(builder, place) for place in range(len(program.inputs) + 1))
    (result,) = builder.inline(program, inputs)
    return Program.parse(builder.finish([(result.to(torch.float32) * factor).index]))
