"""The `sumi-refiner` command. Its modules import torch inside a command, so that --help is instant."""

import io
import sys
from typing import Any

import typer

from sumi_refiner import __version__
from sumi_refiner.cli import complete, evaluate, launch, refine, train
from sumi_refiner.cli.messages import EXPECTED_ERRORS, report, say

# typer does not export the class, and takes it from click or from its own copy, depending on its version.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(refine.refine)
app.command()(complete.complete)
app.command()(complete.demo)
app.command()(train.train)
app.command()(evaluate.evaluate)
app.command()(evaluate.figure)
app.command(context_settings=launch.CONTEXT_SETTINGS)(launch.launch)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")
) -> None:
    """Refine and complete point clouds with SUMI, and train it on your own shapes."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"sumi-refiner {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run the command. An error of use is one line and exit status 1, or 2 for a bad command line."""
    # Redirected on Windows, it has a code page that lacks most of the letters that a file's name can have.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(arguments, prog_name="sumi-refiner", standalone_mode=False)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "sumi-refiner"
        say(f"error: {error.format_message()} See `{command} --help`.", error=True)
        status = 2
    except EXPECTED_ERRORS as error:
        report(error)
        status = 1
    except typer.Abort:
        status = 130
    sys.exit(status or 0)
