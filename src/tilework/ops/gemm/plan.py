"""From a Product and its Policy to launches, through the Policy's back end."""

from collections.abc import Iterator
from dataclasses import replace

from tilework.ops.gemm.common.groups import table_launches
from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.problem import GemmProblem
from tilework.ops.gemm.product import Product
from tilework.ops.quant.defaults import choose_quant_policy
from tilework.ops.quant.plan import quant_launches
from tilework.runtime.gpu import Gpu
from tilework.runtime.launch import Launch


def gemm_launches(problem: GemmProblem, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    product = problem.product
    if work := product.quantization:
        yield from quant_launches(work, choose_quant_policy(work, gpu), gpu)
    if problem.offsets is not None and product.rows > 0 and product.columns > 0:
        yield from table_launches(product, problem.offsets, policy.tile_m, gpu)
    yield from product_launches(product, policy, gpu)


def extended(product: Product, policy: GemmPolicy) -> Product:
    """Its last bias as further steps of K, if the back end can. That keeps the bias out of memory."""
    if not product.earlier or not policy.backend.extends(product, policy, product.earlier[-1]):
        return product
    *earlier, last = product.earlier
    return replace(product, biases=product.biases[:-1], earlier=tuple(earlier), extension=last)


def product_launches(product: Product, policy: GemmPolicy, gpu: Gpu) -> Iterator[Launch]:
    if product.rows > 0 and product.columns > 0:
        policy.check_against(product, gpu)
        yield from policy.backend.launches(product, policy, gpu)
