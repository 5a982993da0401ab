"""The commands and their flags. Nothing heavy is imported until a command needs it."""

import importlib
import os
import sys
import time
from typing import Annotated

import typer

from samestep.config.presets import recipes_with_commands
from samestep.errors import BAD_INPUT, InputError, RunError, SampleError, exit_status
from samestep.processes import stop_request
from samestep.report.console import print_error
from samestep.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"samestep {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Train PyTorch models on one process or many. The cluster never changes the result."""


@app.command()
def train(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A YAML file, or a preset such as classification/small.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The run folder.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value]...", help="Settings that replace the source's.")
    ] = None,
    nproc: Annotated[int | None, typer.Option(metavar="N", min=1, help="Processes to start on this host.")] = None,
    stop_at: Annotated[int | None, typer.Option(metavar="STEP", min=0, help="Save and exit 75 at this step.")] = None,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", min=0, help="Restart from the last checkpoint after a failure.")
    ] = 0,
    accept_changes: Annotated[
        bool,
        typer.Option("--accept-changes", help="Resume although settings or data that alter the result have changed."),
    ] = False,
    reset_optimizer: Annotated[
        bool, typer.Option("--reset-optimizer", help="Resume with fresh optimiser state.")
    ] = False,
) -> None:
    """Train, or resume the run in DIR.

    Exit status: 0 finished; 2 bad settings or input; 75 stopped early and saved; 1 any other failure.
    """
    started = time.monotonic()
    with stop_request.listening():  # from now on, so that an early signal also ends in a clean stop
        from samestep.cli.train import TrainCommand, read_command

        try:
            command = TrainCommand(
                *read_command(source, overrides or []), out, stop_at, accept_changes, reset_optimizer, started
            )
            status = command.start(nproc, max_restarts)
        except InputError as error:
            if os.environ.get("LOCAL_RANK", "0") == "0":
                print_error(str(error))
            status = BAD_INPUT
        sys.exit(status)


def main() -> None:
    for recipe in recipes_with_commands():
        if sys.argv[1:2] != ["train"]:
            app.add_typer(importlib.import_module(f"samestep.recipes.{recipe}.commands").app, name=recipe)
    try:
        app(prog_name="samestep")
    except (InputError, RunError, SampleError) as error:
        print_error(str(error))
        sys.exit(exit_status(error))
