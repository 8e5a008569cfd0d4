"""The layer's two products."""

from tilework.moe.kernel import weighted
from tilework.moe.problem import LayerProblem
from tilework.ops.gemm.product import Product, Term
from tilework.ops.sorting.plan import sorted_routes
from tilework.pointwise import Program, device_function
from tilework.runtime.buffer import Buffer


def gate_up_product(problem: LayerProblem) -> Product:
    """Gathers each route's token as it loads, and activates before it stores."""
    sort = problem.sort
    return Product(
        "gate and up",
        rows=sort.routes,
        a=Term.of(problem.x, gather=max(sort.ids.shape[1], 1)),
        b=problem.gate_up.mT,
        out=Term.of(_activations(problem)),
        pairing=pairing_of(problem.gated, problem.interleaved),
        biases=_biases(problem.gate_up_bias),
        function=device_function(Program.parse(problem.activation)),
        is_linear=False,
        grouped=True,
        routes=sorted_routes(sort),
    )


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


def pairing_of(gated: bool, interleaved: bool) -> str:
    return "none" if not gated else "interleaved" if interleaved else "halves"


def weighted_routes(problem: LayerProblem) -> Buffer:
    return Buffer.dense("weighted_routes", (problem.sort.routes, problem.down.shape[1]), problem.x.dtype)


def _activations(problem: LayerProblem) -> Buffer:
    return Buffer.dense("activations", (problem.sort.routes, problem.down.shape[2]), problem.x.dtype)


def _biases(bias: Buffer | None) -> tuple[Term, ...]:
    return () if bias is None else (Term(bias.unsqueeze(1)),)
