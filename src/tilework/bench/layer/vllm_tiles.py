"""The best of 6 to 17 tilings of vLLM 0.26's kernel for each bf16 cell, measured on an H100."""

_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")

_TILES = {
    ("mixtral", 1): (16, 32, 256, 1, 4, 3),
    ("mixtral", 16): (16, 64, 128, 1, 4, 5),
    ("mixtral", 128): (64, 128, 128, 1, 8, 4),
    ("mixtral", 1024): (128, 256, 64, 16, 8, 4),
    ("mixtral", 8192): (128, 256, 64, 16, 8, 4),
    ("qwen3", 1): (16, 64, 64, 1, 4, 5),
    ("qwen3", 16): (16, 32, 256, 1, 4, 3),
    ("qwen3", 128): (16, 128, 128, 1, 4, 2),
    ("qwen3", 1024): (64, 128, 64, 1, 4, 3),
    ("qwen3", 8192): (128, 256, 64, 16, 8, 4),
    ("olmoe", 1): (16, 32, 128, 1, 4, 4),
    ("olmoe", 16): (16, 32, 256, 1, 4, 3),
    ("olmoe", 128): (32, 128, 128, 1, 4, 3),
    ("olmoe", 1024): (128, 256, 64, 1, 8, 4),
    ("olmoe", 8192): (128, 256, 64, 16, 8, 4),
    ("dsv3", 1): (16, 32, 128, 1, 4, 4),
    ("dsv3", 16): (16, 32, 128, 1, 4, 4),
    ("dsv3", 128): (16, 128, 128, 1, 4, 3),
    ("dsv3", 1024): (64, 128, 64, 1, 4, 3),
    ("dsv3", 8192): (128, 256, 64, 16, 8, 4),
}


def tuned_tiles(model: str, tokens: int) -> dict[str, int]:
    if (model, tokens) not in _TILES:
        raise LookupError("vLLM has not been tuned for this cell")
    return dict(zip(_FIELDS, _TILES[model, tokens], strict=True))
