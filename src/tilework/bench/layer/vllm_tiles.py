"""The best of 6 to 17 tilings of vLLM 0.26's kernel for each cell, measured on an H100."""

from tilework.bench.layer.cases import Shape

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


def tuned_tiles(shape: Shape, tokens: int, precision: str, has_blocks: bool) -> list[dict[str, int]]:
    """A cell's own tiles. A cell that was not tuned gets, to choose from, all of similar token counts.

    Block scales were not tuned for. They get the fp8 tiles, cut down to one block.
    """
    cells = [(shape.name, tokens)]
    if cells[0] not in _TILES or shape.skew:
        cells = [cell for cell in _TILES if cell[1] / 16 <= min(tokens, 8192) <= cell[1] * 16]
    distinct = dict.fromkeys(_TILES[cell][_PRECISIONS.index(precision)] for cell in cells)
    choices = [dict(zip(_FIELDS, tiles, strict=True)) for tiles in distinct]
    sides = ("BLOCK_SIZE_N", "BLOCK_SIZE_K") if has_blocks else ()
    return [tiles | {side: min(tiles[side], 128) for side in sides} for tiles in choices]
