"""`tilework bench`: time Tilework beside its peers. Bare, it times the layer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilework.cli._layer_options import DtypeOption, TokensOption, parse_layer_options, split
from tilework.cli._results import saving, writing
from tilework.cli._terminal import DeviceOption, fail, print_table, resolve_device, with_progress

if TYPE_CHECKING:
    import torch

    from tilework.bench.report import Cell

app = typer.Typer()

_MOST_SKEW = 10  # at this Zipf exponent, nearly every token already takes the same experts

JsonOption = Annotated[
    Path | None,
    typer.Option("--json", help="Write the results here. Only a run that succeeds replaces a file."),
]


@app.callback(invoke_without_command=True)
def layer(
    context: typer.Context,
    models: Annotated[
        str | None,
        typer.Option(
            help="Any of mixtral,qwen3,olmoe,dsv3,gptoss,granite; a model's Hub name, folder or "
            "config.json; or experts, top-k, hidden and intermediate sizes as in 72x4x1024x352. Default: the "
            "first four on a GPU, granite on a CPU."
        ),
    ] = None,
    tokens: TokensOption = None,
    peers: Annotated[
        str | None,
        typer.Option(
            help="Any of vllm,vllm-tuned,sonicmoe,transformers,humming,humming-grouped,triton-kernels,"
            "deepgemm (by default all of those), batch-invariant, fast-sums or none."
        ),
    ] = None,
    dtype: DtypeOption = None,
    skew: Annotated[
        float | None, typer.Option(help="Route by Zipf's law with this exponent, such as 1. Default: evenly.")
    ] = None,
    eager: Annotated[
        bool | None, typer.Option("--eager", help="Use no CUDA graph, so that the host's cost counts.")
    ] = None,
    json_path: JsonOption = None,
    device: DeviceOption = None,
) -> None:
    """Time the MoE layer beside the peers that are installed.

    Every contender gets the same inputs, and its output is checked. Lists are separated by commas.
    """
    if context.invoked_subcommand is not None:
        if any(value is not None and value is not False for value in context.params.values()):
            fail(f"Options before {context.invoked_subcommand} are the layer's: put its own after it.")
        return
    from tilework.bench.layer.contenders import build_tilework, default_peers, find_peers
    from tilework.bench.layer.grid import time_shape
    from tilework.bench.report import OURS
    from tilework.moe.tuning import tuning_path
    from tilework.runtime.buffer import dtype_name
    from tilework.runtime.dtypes import short_name
    from tilework.runtime.gpu import gpu_of

    target = resolve_device(device)
    shapes, token_counts, precision, scheme = parse_layer_options(models, tokens, dtype, target)
    if not 0 <= (skew or 0) <= _MOST_SKEW:
        fail(f"--skew takes a number from 0 to {_MOST_SKEW}, not {skew}.")
    try:
        names = [] if peers == "none" else split(peers) or default_peers(scheme)
        present, absent = find_peers(names, target, scheme)
    except ValueError as error:
        fail(error)

    builders = {OURS: build_tilework, **present}
    timed = partial(time_shape, dtype=precision, scheme=scheme, graph=not eager)
    shapes = [replace(shape, skew=skew or 0) for shape in shapes]
    cells = (cell for shape in shapes for cell in timed(shape, token_counts, builders, target))
    if (gpu := gpu_of(target)) and tuning_path(gpu).exists():
        typer.echo(f"Tilework uses the tiles in {tuning_path(gpu)} where it has them.")
    subject = f"The MoE layer in {scheme or dtype_name(precision)}"
    variant = scheme or short_name(str(precision))
    if skew:
        subject += f", with routing skewed by {skew},"
        variant += f", skew {skew:g}"
    if eager:
        variant += ", eager"
    total = len(shapes) * len(token_counts)
    _run(subject, target, absent, cells, total, json_path, variant=variant, graph=not eager)


@app.command()
def training(
    models: Annotated[str | None, typer.Option(help="As for the layer.")] = None,
    tokens: Annotated[str | None, typer.Option(help="Default: 8192 on a GPU, 16 on a CPU.")] = None,
    json_path: JsonOption = None,
    device: DeviceOption = None,
) -> None:
    """Time the layer's forward and backward passes in bf16, beside transformers' grouped_mm."""
    from tilework.bench.layer.contenders import build_tilework, find_peers
    from tilework.bench.layer.training import time_training
    from tilework.bench.report import OURS

    target = resolve_device(device)
    tokens = tokens or ("8192" if target.type == "cuda" else "16")
    shapes, counts, *_ = parse_layer_options(models, tokens, None, target)
    present, absent = find_peers(["transformers"], target)
    builders = {OURS: build_tilework, **present}
    cells = (time_training(shape, count, builders, target) for shape in shapes for count in counts)
    _run("Forward and backward", target, absent, cells, len(shapes) * len(counts), json_path, graph=False)


@app.command()
def chart(
    results: Annotated[list[Path], typer.Argument(help="Files that `tilework bench --json` wrote.")],
    out: Annotated[Path, typer.Option(help="An .svg, .png or .pdf file.")] = Path("layer.svg"),
) -> None:
    """Draw the layer's times: ours, each peer's and the floor, by tokens."""
    try:
        from tilework.bench.layer.chart import draw, read_panels
    except ImportError:
        fail("Drawing needs Matplotlib: pip install 'tilework[chart]'.")
    if out.suffix.lower() not in (".svg", ".png", ".pdf"):
        fail(f"--out takes an .svg, .png or .pdf file, not {out}.")
    try:
        with writing(out):
            draw(read_panels(results), out)
    except ValueError as error:
        fail(error)
    typer.echo(f"Saved {out}.")


@app.command()
def gemm(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time gemm, plain and with bias, GELU and a residual fused in, beside PyTorch and vLLM's CUTLASS."""
    from tilework.bench.gemm import CASES, time_gemms

    target = resolve_device(device)
    _run_beside_vllm("GEMM", target, time_gemms, len(CASES[target.type]), json_path)


@app.command()
def topk(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time top-k softmax, beside vLLM's if it is installed."""
    from tilework.bench.routing import CASES, time_topk

    _run_beside_vllm("Top-k softmax", resolve_device(device), time_topk, len(CASES), json_path)


@app.command()
def sorting(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time the sort of routes into blocks of 64, beside vLLM's if it is installed."""
    from tilework.bench.routing import CASES, time_sorting

    _run_beside_vllm("Sorting", resolve_device(device), time_sorting, len(CASES), json_path)


@app.command()
def smoothquant(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time smoothing and rounding to int8, beside PyTorch."""
    from tilework.bench.quant import CASES, time_quantization

    target = resolve_device(device)
    _run("SmoothQuant", target, {}, time_quantization(target), len(CASES[target.type]), json_path)


@app.command()
def reduce(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time several reductions in one read, beside PyTorch and the GPU's read bandwidth."""
    from tilework.bench.reduce import CASES, time_reductions

    target = resolve_device(device)
    _run("Reductions", target, {}, time_reductions(target), 2 * len(CASES[target.type]), json_path)


def _run_beside_vllm(
    subject: str, device: "torch.device", time: Callable[..., Iterable["Cell"]], total: int, path: Path | None
) -> None:
    from tilework.bench.layer.contenders import find_peers

    present, absent = find_peers(["vllm"], device)
    _run(subject, device, absent, time(device, bool(present)), total, path)


def _run(
    subject: str,
    device: "torch.device",
    absent: dict[str, str],
    cells: Iterable["Cell"],
    total: int,
    json_path: Path | None,
    variant: str | None = None,
    graph: bool = True,
) -> None:
    """Time a benchmark's cells. A run that is cut short still shows and saves those that it finished."""
    from tilework.bench.machine import device_name, installed_versions
    from tilework.bench.report import Report

    report = Report(device_name(device), installed_versions(), absent, variant=variant)
    method = "in a CUDA graph" if graph and device.type == "cuda" else "by the wall clock"
    with saving(report, json_path) as save:
        typer.echo(f"{subject} on {report.device}: microseconds a call, {method}.")
        try:
            for cell in with_progress(cells, total, "Timing"):
                report.cells.append(cell)
                save()
        except MemoryError as error:
            fail(error)
        finally:
            if report.cells:
                typer.echo("Beside a peer's time is its ratio to ours: above 1x, Tilework is faster.\n")
                print_table(report.table())
                typer.echo("\n".join(["", *report.mean_lines(), *report.problem_lines()]))
        if not report.passed:
            raise typer.Exit(1)
