"""Draw the layer's results: a panel for each variant and shape, with tokens across."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tilework.bench.report import OURS
from tilework.runtime.checks import check_type
from tilework.runtime.files import replacing

_COLOURS = {
    OURS: "#d1495b",
    "vllm-tuned": "#00798c",
    "vllm": "#8fc1c9",
    "sonicmoe": "#edae49",
    "triton-kernels": "#66a182",
    "deepgemm": "#6a4c93",
}
_TICKS = (1, 1.5, 2, 3, 5, 8, 12)

Series = dict[str, dict[int, float]]  # by contender and tokens
Panels = dict[tuple[str, str], Series]  # by variant and shape


def read_panels(documents: Sequence[Path]) -> Panels:
    """Times are over the floor where there is one. The first file to time a contender in a cell counts."""
    panels: Panels = {}
    for path in documents:
        try:
            document = json.loads(path.read_bytes())
            check_type("variant", document["variant"], str)
            for cell in document["cells"]:
                _add(panels.setdefault((document["variant"], cell["case"]["model"]), {}), cell)
        except OSError as error:
            raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not what `tilework bench --json` writes for the layer.") from error
    if not panels:
        raise ValueError("There are no results to draw.")
    return panels


def _add(series: Series, cell: dict[str, Any]) -> None:
    tokens, floor = cell["case"]["tokens"], cell["floor_microseconds"]
    for name, result in cell["measurements"].items():
        if result["microseconds"]:
            series.setdefault(name, {}).setdefault(tokens, result["microseconds"] / (floor or 1))
    if floor:
        series.setdefault("floor", {})[tokens] = 1


def draw(panels: Panels, path: Path) -> None:
    """The path's ending chooses the format."""
    variants, models = (list(dict.fromkeys(names)) for names in zip(*panels, strict=True))
    figure = Figure(figsize=(max(2.6 * len(models), 5), 2 * len(variants) + 0.8), layout="constrained")
    grid = figure.subplots(len(variants), len(models), squeeze=False, sharex=True, sharey=True)
    legend = {}
    for (variant, model), series in panels.items():
        axes = grid[variants.index(variant), models.index(model)]
        for name, points in series.items():
            style: dict[str, Any] = (
                {"color": "black", "linestyle": "--"} if name == "floor" else {"marker": "."}
            )
            style = {
                "color": _COLOURS.get(name, "#999999"),
                "linewidth": 2.2 if name == OURS else 1.2,
            } | style
            (legend[name],) = axes.loglog(*zip(*sorted(points.items()), strict=True), **style)
        axes.set_title(f"{model}, {variant}", fontsize=10, parse_math=False)
    counts = sorted({count for series in panels.values() for points in series.values() for count in points})
    has_floor = "floor" in legend
    for axes in grid.flat:
        axes.set_xticks(counts, map(str, counts))
        if has_floor:
            ticks = [tick for tick in _TICKS if tick < axes.get_ylim()[1]]
            axes.set_yticks(ticks, [f"{tick}x" for tick in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("tokens", fontsize=10)
    figure.supylabel(
        f"{'time over the floor' if has_floor else 'microseconds'} (lower is faster)", fontsize=10
    )
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilework"}),
        replacing(path) as draft,
    ):
        figure.savefig(draft, format=path.suffix[1:] or None)
