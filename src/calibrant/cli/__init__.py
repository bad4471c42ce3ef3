"""The ``calibrant`` command-line interface.

Each subcommand is one function in ``cli/commands/``, registered below. It imports array libraries
inside its body, so that ``--help`` starts quickly, and reports a failure by raising a
`CalibrantError`. To add an option, see ``cli/options.py``.
"""

import atexit
import gc
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from calibrant.cli.commands.apply import apply
from calibrant.cli.commands.check import check
from calibrant.cli.commands.compare import compare
from calibrant.cli.commands.cutoff import cutoff
from calibrant.cli.commands.export import export
from calibrant.cli.commands.fit import fit
from calibrant.cli.commands.monitor import monitor
from calibrant.cli.commands.plan import plan
from calibrant.cli.commands.update import update
from calibrant.cli.output import run_command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (fit, update, apply, check, compare, monitor, plan, cutoff, export):
    app.command()(_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"calibrant {version('calibrant')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, description="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Convert a classifier's scores to calibrated probabilities."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the CLI on `arguments` (by default ``sys.argv``), and exit with its status."""
    # Skip the garbage collection at exit, which takes a sixth of a command's run time.
    atexit.register(gc.freeze)
    raise SystemExit(
        run_command(lambda: app(arguments, prog_name="calibrant", standalone_mode=False))
    )
