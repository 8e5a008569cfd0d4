"""The backward pass's products. Their rows are sorted routes, and tokens' rows are gathered as they load."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from tilework.moe.backward.kernel import Sink, through_activation
from tilework.moe.backward.problem import BackwardProblem
from tilework.moe.factors import converted
from tilework.moe.products import times_constant
from tilework.moe.weights import Projection
from tilework.ops.gemm.outer import is_transposed, outer_product
from tilework.ops.gemm.product import Product, Term
from tilework.ops.sorting.plan import sorted_routes
from tilework.pointwise import Program, device_function
from tilework.runtime.buffer import Buffer
from tilework.runtime.launch import Varying

# Activations of more bytes than this are made again for down's wgrad, so many columns at a time.
# That reads the pre-activations once more, which is 2.5% of a step at Mixtral's sizes.
MOST_ACTIVATION_BYTES, SLAB_COLUMNS = 2**28, 2048


@dataclass(frozen=True)
class Stage:
    """One projection's share of the pass."""

    problem: BackwardProblem
    name: str
    upstream: Term  # the gradient of its result
    inputs: Term

    @property
    def projection(self) -> Projection:
        projection: Projection = getattr(self.problem.experts, self.name)
        lora = projection.lora and converted(projection.lora, self.problem.x.dtype)
        return projection._replace(lora=lora)

    def dgrad(self, out: Buffer, update: Buffer) -> Product:
        """An adapter's share goes through `update`, and joins the sums as a bias does."""
        weight, lora = self.projection.weight, self.projection.lora
        b = Buffer.dense("expanded weights", weight.shape, self.problem.x.dtype)
        product = self.by_experts("dgrad", self.upstream, b if weight.is_quantized else weight.codes, out)
        if lora is None:
            return product
        through_a = self.by_experts("dgrad of a", self._through_b().out, lora.a, update)
        return replace(product, biases=(Term.of(update),), earlier=(self._through_b(), through_a))

    def wgrad(self) -> Product:
        return self._outer("", self.upstream, self.inputs)

    def thin_products(self, follows_dgrad: bool) -> Iterator[Product]:
        """Those of the bias and the adapter, in order."""
        problem, lora = self.problem, self.projection.lora
        if problem.shares and problem.wants(f"{self.name}_bias"):
            shares = problem.shares.view((2, problem.sort.routes), (1, 2)).select(self.name == "gate_up").mT
            yield self._outer("_bias", Term.of(shares, gather=1), self.upstream)
        if lora and problem.wants(f"{self.name}_lora"):
            yield from [] if follows_dgrad else [self._through_b()]
            yield self._outer("_lora", self._through_b().out, self.inputs)
        if lora and problem.wants(f"{self.name}_lora_b"):
            yield (through_a := self._to_rank("a", self.inputs, lora.a.mT))
            yield self._outer("_lora_b", self.upstream, through_a.out)

    def _through_b(self) -> Product:
        assert self.projection.lora is not None
        return self._to_rank("dgrad of b", self.upstream, self.projection.lora.b)

    def _to_rank(self, role: str, rows: Term, factor: Buffer) -> Product:
        assert self.projection.lora is not None
        low = Buffer.dense(
            f"{role} for {self.name}", (self.problem.sort.routes, factor.shape[2]), factor.dtype
        )
        product = self.by_experts(role, rows, factor, low)
        return replace(product, function=times_constant(self.projection.lora.scale))

    def by_experts(self, role: str, a: Term, b: Buffer, out: Buffer) -> Product:
        sort, name = self.problem.sort, f"{role} of {self.name}"
        return Product(name, sort.routes, a, b, Term.of(out), grouped=True, routes=sorted_routes(sort))

    def _outer(self, part: str, of_outputs: Term, of_inputs: Term) -> Product:
        problem, name = self.problem, self.name + part
        out = problem.gradients[name]
        if part == "_bias":
            out = Buffer.dense(out.name, (out.shape[0], 1, out.shape[1]), out.dtype)
        factors = of_outputs, of_inputs
        left, right = factors[::-1] if is_transposed(problem.experts.trained[name]) else factors
        return outer_product(
            f"wgrad of {name}", left, right, out, ends_of(problem), sorted_routes(problem.sort)
        )


def stages(problem: BackwardProblem) -> tuple[Stage, Stage]:
    """Down's, then gate_up's."""
    upstream, x = (Term.of(each, problem.ids.shape[1]) for each in (problem.upstream, problem.x))
    down = Stage(problem, "down", upstream, Term.of(_activations(problem)))
    return down, Stage(problem, "gate_up", Term.of(_projected(problem)), x)


def ends_of(problem: BackwardProblem) -> Buffer:
    return Buffer.dense("ends", (problem.experts.sizes[0],), torch.int32)


def goes_past_down(problem: BackwardProblem) -> bool:
    return any(not name.startswith("down") for name in problem.wanted.split())


def down_dgrad(problem: BackwardProblem, dots: Buffer | None = None) -> Product:
    """With the activation's backward as its epilogue."""
    if not goes_past_down(problem):
        return _only_activations(problem, _activations(problem), 0)
    shape = problem.sort.routes, problem.experts.sizes[2]
    # Not yet scaled by the routing weight, these could overflow float16 where the gradient does not.
    wide = torch.float32 if problem.x.dtype == torch.float16 else problem.x.dtype
    down, _ = stages(problem)
    product = down.dgrad(Buffer("sums", shape, (0, 1), wide), Buffer.dense("update", shape, wide))
    is_projected = any(name == "x" or name.startswith("gate_up") for name in problem.wanted.split())
    stores_activations = problem.wants("down", "down_lora", "down_lora_b") and not has_slabs(problem)
    projected = _projected(problem) if is_projected else None
    activations = _activations(problem) if stores_activations else None
    return _into_sink(problem, product, 0, projected, activations, dots)


def has_slabs(problem: BackwardProblem) -> bool:
    if not problem.wants("down") or problem.wants("down_lora", "down_lora_b"):
        return False
    if problem.experts.sizes[2] <= 2 * SLAB_COLUMNS or is_transposed(problem.experts.trained["down"]):
        return False
    return _activations(problem).nbytes > MOST_ACTIVATION_BYTES


def slabs(problem: BackwardProblem) -> Iterator[tuple[Product, Product]]:
    """For each slab of columns, its activations and its share of down's wgrad."""
    width, upstream, routes = problem.experts.sizes[2], stages(problem)[0].upstream, problem.sort.routes
    for first in range(0, width, SLAB_COLUMNS):
        slab = Buffer.dense("activations", (routes, min(SLAB_COLUMNS, width - first)), problem.x.dtype)
        out = _columns(problem.gradients["down"], first, slab.shape[1])
        rest = out, ends_of(problem), sorted_routes(problem.sort)
        yield (
            _only_activations(problem, slab, first),
            outer_product("wgrad of down", upstream, Term.of(slab), *rest),
        )


def _only_activations(problem: BackwardProblem, out: Buffer, first: int) -> Product:
    """The dgrad's epilogue after an empty K, for the columns from `first`."""
    down, _ = stages(problem)
    nothing = problem.upstream.view((problem.experts.sizes[0], 0, out.shape[1]), (0, 0, 0))
    sums = Buffer("sums", out.shape, (0, 1), torch.float32)
    product = down.by_experts("dgrad", down.upstream, nothing, sums)
    return _into_sink(problem, replace(product, name="activations"), first, activations=out)


def _into_sink(
    problem: BackwardProblem,
    product: Product,
    first_column: int,
    projected: Buffer | None = None,
    activations: Buffer | None = None,
    dots: Buffer | None = None,
) -> Product:
    experts, routes = problem.experts, problem.sort.routes
    activation, derivative = (
        device_function(Program.parse(each)) for each in (experts.activation, experts.derivative)
    )
    sink = Sink(
        projected,
        activations,
        dots,
        Varying(routes),
        product.columns,
        experts.pairing,
        activation,
        derivative,
    )
    width = experts.sizes[2]
    side_by_side = problem.kept.view((2, routes, width), (width, problem.kept.shape[2], 1))
    side_by_side = _columns(side_by_side, first_column, product.columns)
    parts = [side_by_side.select(part).permute(1, 2) for part in range(2 if experts.gated else 1)]
    operands = tuple(Term.of(each, gather=1) for each in (problem.weights.view((routes, 1), (1, 0)), *parts))
    return replace(product, function=through_activation, is_linear=False, operands=operands, sink=sink)


def _columns(stack: Buffer, first: int, count: int) -> Buffer:
    return stack.permute(2, 0, 1).select(first, count).permute(1, 2, 0)


def gate_up_dgrad(problem: BackwardProblem) -> Product:
    rows = _borrowed(problem, "gate_up", "routes' gradients", problem.x.shape[1])
    return stages(problem)[1].dgrad(rows, update=rows)  # a block reads each element before it writes it


def through_bias(problem: BackwardProblem, bias: Buffer) -> Product:
    """[tokens, experts]: the share of a routing weight's gradient that comes from down's bias."""
    out = Buffer.dense("through bias", (problem.x.shape[0], bias.shape[0]), torch.float32)
    return Product(
        "through bias", out.shape[0], Term.of(problem.upstream), bias.mT.unsqueeze(0), Term.of(out)
    )


def _activations(problem: BackwardProblem) -> Buffer:
    return Buffer.dense("activations", (problem.sort.routes, problem.experts.sizes[2]), problem.x.dtype)


def _projected(problem: BackwardProblem) -> Buffer:
    return _borrowed(problem, "down", "projected", problem.kept.shape[2])


def _borrowed(problem: BackwardProblem, lender: str, name: str, width: int) -> Buffer:
    """Rows that lie in a weight's gradient if they fit. The plan writes that only after their last use."""
    gradient, routes = problem.gradients.get(lender), problem.sort.routes
    fits = gradient is not None and routes * width <= gradient.numel
    return Buffer.dense(gradient.name if gradient and fits else name, (routes, width), problem.x.dtype)
