"""Every pipeline with every epilogue, what each pipeline must take, and random factors."""

import contextlib
from dataclasses import dataclass

import pytest
import torch

import tilework as tw
from support import INTERPRETED, dirty_memory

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

    def run(self, operator, a, b, *args, **keywords):
        """What the pipeline need not take it must refuse, and the default Policy then runs instead."""
        pairs = [(a, b)] if torch.is_tensor(a) else list(zip(a, b, strict=True))
        policy = self.policy(pairs[0][0].dtype)
        if self.pipeline is None and not INTERPRETED:  # so a machine without a GPU checks the limits too
            for pipeline in _TILES:
                planned = {"policy": Path(pipeline).policy(pairs[0][0].dtype), "gpu": "h100"}
                with _expecting(must_take(pipeline, *pairs[0], **keywords), pipeline):
                    tw.explain(operator, a, b, *args, **planned, **keywords)
        if not (_has(self.pipeline) and all(must_take(self.pipeline, *each, **keywords) for each in pairs)):
            with _expecting(False, self.pipeline):
                operator(a, b, *args, policy=policy, **keywords)
            policy = None
        with dirty_memory():
            return operator(a, b, *args, policy=policy, **keywords)


def must_take(pipeline, a, b, gated=False, a_scale=None, b_scale=None, **others):
    """The table of docs/gemm.md, on a GPU that has the pipeline."""
    if pipeline == "tma":
        return _runs_along(b, -2)
    if pipeline != "hopper":
        return True
    by_rows, by_columns = _runs_along(a, -1), _runs_along(b, -2)
    if a.itemsize != 2 or _k_block(a_scale, a, -1) or _k_block(b_scale, b, -2):
        return a.itemsize == 1 and by_rows and by_columns and _has_whole_blocks(a, b, gated, a_scale, b_scale)
    takes_a = by_rows or (_runs_along(a, -2) and b.ndim == 2)
    return takes_a and (by_columns or (_runs_along(b, -1) and not (gated and b.shape[-1] % 16)))


def _k_block(scale, factor, axis):
    """The K that shares a scale, or 0 for all of it."""
    has_blocks = torch.is_tensor(scale) and scale.ndim == factor.ndim and scale.shape[axis] > 1
    return _block(scale, factor, axis) if has_blocks else 0


def _block(scale, factor, axis):
    return 1 << (-(-factor.shape[axis] // scale.shape[axis]) - 1).bit_length()


def _has_whole_blocks(a, b, gated, a_scale, b_scale):
    of_a, of_b = _k_block(a_scale, a, -1), _k_block(b_scale, b, -2)
    columns = (_block(b_scale, b, -1), b.shape[-1] // 2 if gated else 0) if of_b else ()
    return not (of_a or of_b) or (
        a.is_floating_point() and not any(each % 128 for each in (of_a, of_b, *columns))
    )


def _runs_along(matrix, axis):
    """Whether that axis is contiguous, and each run of it starts on a multiple of 16 bytes."""
    steps = [stride * matrix.itemsize for stride in matrix.stride()]
    return steps.pop(axis) == matrix.itemsize and not any(each % 16 for each in [matrix.data_ptr(), *steps])


def _has(pipeline):
    if INTERPRETED or pipeline not in ("tma", "hopper"):
        return True
    major = 0 if torch.version.hip else torch.cuda.get_device_capability()[0]
    return major == 9 or (major > 9 and pipeline == "tma")


def _expecting(taken, pipeline):
    refusal = pytest.raises(ValueError, match=f"^policy asks for the {pipeline} pipeline")
    return contextlib.nullcontext() if taken else refusal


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
