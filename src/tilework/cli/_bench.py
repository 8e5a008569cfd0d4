"""`tilework bench`: time Tilework beside its peers. Bare, it times the layer."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilework.cli._terminal import DeviceOption, fail, print_table, resolve_device, with_progress

if TYPE_CHECKING:
    import torch

    from tilework.bench.report import Cell, Report

app = typer.Typer()

JsonOption = Annotated[Path | None, typer.Option("--json", help="Write the results here, after every cell.")]


@app.callback(invoke_without_command=True)
def layer(
    context: typer.Context,
    models: Annotated[
        str | None,
        typer.Option(
            help="Any of mixtral,qwen3,olmoe,dsv3,granite, or experts, top-k, hidden and intermediate sizes "
            "as in 72x4x1024x352. Default: the first four on a GPU, granite on a CPU."
        ),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Default: 1,16,128,1024,8192 on a GPU, 1,16,128 on a CPU.")
    ] = None,
    peers: Annotated[
        str | None, typer.Option(help="Any of vllm,vllm-tuned,transformers, or none. Default: all.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16, int8, fp8 or fp8-block. Default: bf16.")] = None,
    json_path: JsonOption = None,
    device: DeviceOption = None,
) -> None:
    """Time the MoE layer beside the peers that are installed.

    Every contender gets the same inputs, and its output is checked. Lists are separated by commas.
    """
    if context.invoked_subcommand is not None:
        if any(value is not None for value in context.params.values()):
            fail(f"Options before {context.invoked_subcommand} are the layer's: put its own after it.")
        return
    from tilework.bench.layer.cases import DEFAULT_MODELS, DEFAULT_TOKENS, parse_shape
    from tilework.bench.layer.contenders import PEERS, build_tilework, find_peers
    from tilework.bench.layer.grid import time_shape
    from tilework.bench.report import OURS
    from tilework.moe.quantize import SCHEMES
    from tilework.runtime.checks import check_choice

    target, scheme = resolve_device(device), None if dtype == "bf16" else dtype
    try:
        check_choice("--dtype", dtype or "bf16", ("bf16", *SCHEMES))
        shapes = [parse_shape(name) for name in _split(models) or DEFAULT_MODELS[target.type]]
        token_counts = [_parse_count(text) for text in _split(tokens)] or DEFAULT_TOKENS[target.type]
        present, absent = find_peers([] if peers == "none" else _split(peers) or PEERS, target, scheme)
    except ValueError as error:
        fail(error)

    builders = {OURS: build_tilework, **present}
    cells = (
        cell for shape in shapes for cell in time_shape(shape, token_counts, builders, target, scheme=scheme)
    )
    _run(
        f"The MoE layer in {scheme or 'bfloat16'}",
        target,
        absent,
        cells,
        len(shapes) * len(token_counts),
        json_path,
    )


@app.command()
def gemm(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time gemm, plain and with bias, GELU and a residual fused in, beside PyTorch."""
    from tilework.bench.gemm import CASES, time_gemms

    target = resolve_device(device)
    _run("GEMM", target, {}, time_gemms(target), len(CASES[target.type]), json_path)


@app.command()
def topk(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time top-k softmax, beside vLLM's if it is installed."""
    from tilework.bench.layer.contenders import find_peers
    from tilework.bench.routing import CASES, time_topk

    target = resolve_device(device)
    present, absent = find_peers(["vllm"], target)
    _run("Top-k softmax", target, absent, time_topk(target, bool(present)), len(CASES), json_path)


@app.command()
def sorting(json_path: JsonOption = None, device: DeviceOption = None) -> None:
    """Time the sort of routes into blocks of 64, beside vLLM's if it is installed."""
    from tilework.bench.layer.contenders import find_peers
    from tilework.bench.routing import CASES, time_sorting

    target = resolve_device(device)
    present, absent = find_peers(["vllm"], target)
    _run("Sorting", target, absent, time_sorting(target, bool(present)), len(CASES), json_path)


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


def _run(
    subject: str,
    device: "torch.device",
    absent: dict[str, str],
    cells: Iterable["Cell"],
    total: int,
    json_path: Path | None,
) -> None:
    from tilework.bench.machine import device_name, installed_versions
    from tilework.bench.report import Report

    report = Report(device_name(device), installed_versions(), absent)
    method = "in a CUDA graph" if device.type == "cuda" else "by the wall clock"
    _fill_and_show(
        f"{subject} on {report.device}: microseconds a call, {method}.", report, cells, total, json_path
    )


def _fill_and_show(
    title: str, report: "Report", cells: Iterable["Cell"], total: int, json_path: Path | None
) -> None:
    """Run any benchmark's cells. A run that is cut short still shows and saves those it finished."""
    _save(report, json_path)  # a bad path should fail before the timing, not after
    typer.echo(title)
    try:
        for cell in with_progress(cells, total, "Timing"):
            report.cells.append(cell)
            _save(report, json_path)
    except MemoryError as error:
        fail(error)
    finally:
        if report.cells:
            typer.echo("Beside a peer's time is its ratio to ours: above 1x, Tilework is faster.\n")
            print_table(report.table())
            typer.echo("\n".join(["", *report.mean_lines(), *report.problem_lines()]))
    if not report.passed:
        raise typer.Exit(1)


def _save(report: "Report", path: Path | None) -> None:
    if path is not None:
        try:
            report.write_json(path)
        except OSError as error:
            fail(f"Cannot write {path}: {error.strerror}.")


def _split(text: str | None) -> list[str]:
    return [part.strip() for part in (text or "").split(",") if part.strip()]


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError(f"--tokens takes positive whole numbers, not {text}.")
    return int(text)
