"""Every pipeline with every epilogue, and random factors."""

from dataclasses import dataclass

import pytest
import torch

import tilework as tw
from support import dirty_memory

_TILES = {"pointer": (64, 128, 4), "swapped": (16, 128, 4), "tma": (64, 128, 4), "hopper": (128, 256, 8)}


@dataclass(frozen=True)
class Path:
    pipeline: str | None = None
    epilogue: str = "direct"
    split_k: int = 1

    def policy(self, dtype):
        if self.pipeline is None:
            return None
        tile_m, tile_n, warps = _TILES[self.pipeline]
        tiles = (tile_m, tile_n, 128 // dtype.itemsize)
        return tw.GemmPolicy(
            self.pipeline, self.epilogue, *tiles, warps, stages=3, band=2, split_k=self.split_k
        )

    def run(self, operator, a, *args, **keywords):
        """Skips the test if the pipeline says that it cannot take these tensors."""
        dtype = a.dtype if isinstance(a, torch.Tensor) else a[0].dtype
        try:
            with dirty_memory():
                return operator(a, *args, policy=self.policy(dtype), **keywords)
        except ValueError as error:
            if not str(error).startswith(f"policy asks for the {self.pipeline} pipeline"):
                raise
            pytest.skip(str(error))


def _param(path):
    marks = [pytest.mark.no_twin] + [pytest.mark.no_interpreter] * (path.pipeline == "hopper")
    return pytest.param(path, id=f"{path.pipeline}-{path.epilogue}-{path.split_k}", marks=marks)


_PATHS = [Path(pipeline, epilogue) for pipeline in _TILES for epilogue in ("direct", "cshuffle")]
_PATHS.append(Path("swapped", "cshuffle", split_k=3))
every_path = pytest.mark.parametrize("path", [pytest.param(Path(), id="default"), *map(_param, _PATHS)])


def random_matrix(*shape, dtype=torch.float16, device="cpu", column_major=False):
    if column_major:
        return random_matrix(*shape[:-2], shape[-1], shape[-2], dtype=dtype, device=device).mT
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    return torch.randn(shape, device=device).to(dtype)


def factors(m, n, k, dtype=torch.float16, device="cpu", groups=()):
    """As a linear layer has them, which every pipeline takes: a row-major and b column-major."""
    a = random_matrix(m, k, dtype=dtype, device=device)
    return a, random_matrix(*groups, k, n, dtype=dtype, device=device, column_major=True)
