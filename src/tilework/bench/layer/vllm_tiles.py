"""Tilings of vLLM 0.26's kernel: each grid cell's best of 6 to 17 on an H100, and candidates for the rest."""

import math

from tilework.bench.layer.cases import SHAPES, Shape

Tiles = tuple[int, ...]

_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_PRECISIONS = ("bf16", "int8", "fp8")

_TILES = {
    ("mixtral", 1): ((16, 32, 256, 1, 4, 3), (16, 32, 256, 1, 4, 4), (16, 64, 256, 1, 4, 3)),
    ("mixtral", 16): ((16, 64, 128, 1, 4, 5), (16, 64, 256, 1, 4, 3), (16, 64, 256, 1, 4, 3)),
    ("mixtral", 128): ((64, 128, 128, 1, 8, 4), (64, 128, 128, 1, 4, 3), (64, 128, 128, 1, 4, 3)),
    ("mixtral", 1024): ((128, 256, 64, 16, 8, 4), (64, 128, 128, 16, 4, 4), (128, 256, 128, 16, 8, 4)),
    ("mixtral", 8192): ((128, 256, 64, 16, 8, 4), (64, 128, 128, 16, 4, 3), (128, 256, 128, 16, 8, 3)),
    ("qwen3", 1): ((16, 64, 64, 1, 4, 5), (16, 32, 256, 1, 4, 3), (16, 64, 128, 1, 4, 5)),
    ("qwen3", 16): ((16, 32, 256, 1, 4, 3), (16, 32, 256, 1, 4, 3), (16, 32, 256, 1, 4, 4)),
    ("qwen3", 128): ((16, 128, 128, 1, 4, 2), (16, 32, 256, 1, 4, 3), (16, 32, 256, 1, 4, 4)),
    ("qwen3", 1024): ((64, 128, 64, 1, 4, 3), (64, 128, 128, 16, 4, 4), (64, 128, 128, 1, 4, 3)),
    ("qwen3", 8192): ((128, 256, 64, 16, 8, 4), (64, 128, 128, 16, 4, 3), (128, 256, 128, 16, 8, 4)),
    ("olmoe", 1): ((16, 32, 128, 1, 4, 4), (16, 32, 256, 1, 4, 3), (16, 64, 128, 1, 4, 5)),
    ("olmoe", 16): ((16, 32, 256, 1, 4, 3), (16, 32, 256, 1, 4, 3), (16, 64, 256, 1, 4, 3)),
    ("olmoe", 128): ((32, 128, 128, 1, 4, 3), (16, 32, 256, 1, 4, 3), (16, 64, 128, 1, 4, 5)),
    ("olmoe", 1024): ((128, 256, 64, 1, 8, 4), (64, 128, 128, 16, 4, 4), (128, 256, 128, 1, 8, 4)),
    ("olmoe", 8192): ((128, 256, 64, 16, 8, 4), (64, 128, 128, 16, 4, 3), (128, 256, 128, 16, 8, 4)),
    ("dsv3", 1): ((16, 32, 128, 1, 4, 4), (16, 32, 256, 1, 4, 4), (16, 64, 128, 1, 4, 5)),
    ("dsv3", 16): ((16, 32, 128, 1, 4, 4), (16, 128, 128, 1, 4, 3), (16, 128, 128, 1, 4, 3)),
    ("dsv3", 128): ((16, 128, 128, 1, 4, 3), (16, 128, 128, 1, 4, 3), (16, 128, 128, 1, 4, 3)),
    ("dsv3", 1024): ((64, 128, 64, 1, 4, 3), (64, 128, 128, 16, 4, 4), (64, 128, 128, 1, 4, 3)),
    ("dsv3", 8192): ((128, 256, 64, 16, 8, 4), (64, 128, 128, 16, 4, 4), (128, 256, 128, 16, 8, 4)),
}

# Tilings, each with the least and most rows an expert for which it is worth trying.
# These heights and widths won no cell of the grid in some precision, but may between its cells.
_BETWEEN: dict[Tiles, tuple[float, float]] = {
    (32, 128, 128, 1, 4, 3): (4, 48),
    (64, 256, 64, 1, 8, 4): (24, 320),
    (128, 128, 64, 16, 8, 4): (48, math.inf),
}
_WITH_BLOCKS: dict[Tiles, tuple[float, float]] = {
    (16, 32, 128, 1, 4, 4): (0, 2),
    (16, 64, 128, 1, 4, 5): (0, 4),
    (16, 64, 128, 1, 4, 4): (0, 8),
    (16, 128, 128, 1, 4, 3): (0, 16),
    (16, 128, 128, 1, 4, 4): (0, 16),
    (32, 128, 128, 1, 4, 3): (4, 32),
    (64, 128, 128, 1, 4, 4): (16, math.inf),
    (64, 128, 128, 16, 4, 3): (16, math.inf),
    (128, 128, 128, 16, 8, 4): (64, math.inf),
    (64, 256, 128, 16, 8, 4): (64, math.inf),
}
_MOST_TILINGS = 8  # each is compiled
_FURTHEST = 8  # times as many rows an expert, or as few, in a cell that lends its tiles


def tuned_tiles(shape: Shape, tokens: int, precision: str, has_blocks: bool) -> list[dict[str, int]]:
    """A tuned cell's own tiles. Any other cell gets several to choose from, by its rows an expert."""
    rows = _rows(shape, tokens)
    if has_blocks:
        choices = _suited(_WITH_BLOCKS, rows)
    elif (shape.name, tokens) in _TILES and not shape.skew:
        choices = [_TILES[shape.name, tokens][_PRECISIONS.index(precision)]]
    else:
        between = _suited(_BETWEEN, rows)
        if precision != "bf16":  # a step of K is at least 128 bytes
            between = [(m, n, 128, *rest) for m, n, _, *rest in between]
        choices = list(dict.fromkeys(between + _nearest_first(rows, precision)))[:_MOST_TILINGS]
    return [dict(zip(_FIELDS, tiles, strict=True)) for tiles in choices]


def _rows(shape: Shape, tokens: int) -> float:
    return tokens * shape.k / shape.experts


def _suited(ranges: dict[Tiles, tuple[float, float]], rows: float) -> list[Tiles]:
    return [tiles for tiles, (least, most) in ranges.items() if least <= rows <= most]


def _nearest_first(rows: float, precision: str) -> list[Tiles]:
    tuned = {(model, tokens): _rows(SHAPES[model], tokens) for model, tokens in _TILES}
    rows = min(max(rows, min(tuned.values())), max(tuned.values()))
    ratios = {cell: max(each / rows, rows / each) for cell, each in tuned.items()}
    cells = sorted((cell for cell in ratios if ratios[cell] <= _FURTHEST), key=ratios.__getitem__)
    return [_TILES[cell][_PRECISIONS.index(precision)] for cell in cells]
