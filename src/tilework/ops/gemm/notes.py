"""What a printed Plan says of a product's launch."""

from tilework.ops.gemm.policy import GemmPolicy
from tilework.ops.gemm.product import Product

_PIPELINES = {
    "pointer": "asynchronous copies, which take any strides on any GPU",
    "swapped": "a has few rows, so b goes on the tall side of the matrix instruction",
    "tma": "the copy engine fetches b, which saves the registers of its addresses",
    "hopper": "a producer keeps loading while two consumers multiply and finish tiles",
}
_EPILOGUES = {
    "direct": "the whole tile is stored at once",
    "cshuffle": "slices pass through shared memory and leave in the output's own order",
}


def product_notes(product: Product, policy: GemmPolicy, tiles: int) -> dict[str, str]:
    rows = product.rows / product.groups
    shape = f"{policy.tile_m} x {policy.tile_n} x {policy.tile_k}, {policy.stages} stages"
    notes = {
        "pipeline": f"{policy.pipeline}: {_PIPELINES.get(policy.pipeline, 'your own')}",
        "epilogue": f"{policy.epilogue}: {_EPILOGUES.get(policy.epilogue, 'your own')}",
        "tile": f"{shape}: for {rows:.3g} rows a group"
        if product.grouped
        else f"{shape}: for {product.rows} rows",
    }
    if policy.split_k > 1:
        merge = "added atomically" if policy.atomic else "merged in order by the next launch"
        notes["split-K"] = (
            f"{policy.split_k}: makes {tiles * policy.split_k} blocks of {tiles} tiles; {merge}"
        )
    return notes
