"""The layer's products: two for all routed experts, and two for each shared one."""

from dataclasses import replace

from tilework.moe.kernel import weighted
from tilework.moe.problem import LayerProblem, Projections
from tilework.ops.gemm.product import Product, Term
from tilework.ops.sorting.plan import sorted_routes
from tilework.pointwise import Program, device_function
from tilework.runtime.buffer import Buffer


def gate_up_product(problem: LayerProblem) -> Product:
    """Gathers each route's token as it loads, and activates before it stores."""
    sort = problem.sort
    tokens = Term.of(problem.x, gather=max(sort.ids.shape[1], 1))
    dense = _gate_up("gate and up", problem.routed, sort.routes, tokens, Term.of(_activations(problem)))
    return replace(dense, grouped=True, routes=sorted_routes(sort))


def down_product(problem: LayerProblem, scatter: bool = True) -> Product:
    """Weights each route in fp32, and stores it at its own number if `scatter`, or else in sorted order."""
    sort = problem.sort
    weight_column = problem.route_weights.view((sort.routes, 1), (1, 0))
    return Product(
        "down",
        rows=sort.routes,
        a=Term.of(_activations(problem)),
        b=problem.down.mT,
        out=Term.of(weighted_routes(problem), gather=1 if scatter else None),
        biases=_biases(problem.down_bias),
        function=weighted,
        operands=(Term.of(weight_column, gather=1),),
        grouped=True,
        routes=sorted_routes(sort),
    )


def shared_products(problem: LayerProblem) -> list[tuple[Product, Product]]:
    """Every token visits a shared expert, so its products are dense."""
    pairs = []
    for expert, output in zip(problem.shared, shared_outputs(problem), strict=True):
        shape = (problem.tokens, expert.down.shape[2])
        activations = Term.of(Buffer.dense("shared_activations", shape, problem.x.dtype))
        gate_up = _gate_up("shared gate and up", expert, problem.tokens, Term.of(problem.x), activations)
        down = Product(
            "shared down",
            rows=problem.tokens,
            a=activations,
            b=expert.down.mT,
            out=Term.of(output),
            biases=_biases(expert.down_bias),
        )
        pairs.append((gate_up, down))
    return pairs


def shared_outputs(problem: LayerProblem) -> list[Buffer]:
    places = range(len(problem.shared_down))
    return [Buffer.dense(f"shared_output[{place}]", problem.x.shape, problem.x.dtype) for place in places]


def _gate_up(name: str, experts: Projections, rows: int, a: Term, out: Term) -> Product:
    return Product(
        name,
        rows,
        a,
        b=experts.gate_up.mT,
        out=out,
        pairing=pairing_of(experts.gated, experts.interleaved),
        biases=_biases(experts.gate_up_bias),
        function=device_function(Program.parse(experts.activation)),
        is_linear=False,
    )


def pairing_of(gated: bool, interleaved: bool) -> str:
    return "none" if not gated else "interleaved" if interleaved else "halves"


def weighted_routes(problem: LayerProblem) -> Buffer:
    return Buffer.dense("weighted_routes", (problem.sort.routes, problem.down.shape[1]), problem.x.dtype)


def _activations(problem: LayerProblem) -> Buffer:
    return Buffer.dense("activations", (problem.sort.routes, problem.down.shape[2]), problem.x.dtype)


def _biases(bias: Buffer | None) -> tuple[Term, ...]:
    return () if bias is None else (Term(bias.unsqueeze(1)),)
