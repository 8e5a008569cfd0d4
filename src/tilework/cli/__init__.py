"""The `tilework` command. Each subcommand imports what it needs when it runs, so help comes quickly."""

import typer

from tilework.cli import _bench, _explain, _generate, _info, _quantize, _run, _tune

_app = typer.Typer(
    help="Mixture-of-Experts kernels on PyTorch and Triton.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_app.command()(_run.run)
_app.command()(_generate.generate)
_app.command()(_quantize.quantize)
_app.command()(_tune.tune)
_app.command()(_info.info)
_app.add_typer(_bench.app, name="bench")
_app.add_typer(_explain.app, name="explain")


def main() -> None:
    _app(prog_name="tilework")
