"""The commands and their flags. Nothing heavy is imported until a command needs it."""

import importlib
import os
import sys
import time
from typing import Annotated

import typer

from samestep.cluster.sagemaker import SageMaker
from samestep.config.presets import recipes_with_commands
from samestep.errors import InputError, RunError, SampleError, exit_status
from samestep.processes import stop_request
from samestep.report.console import print_error
from samestep.version import __version__

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_PRINTING_SECONDS = 1.0  # a launcher may kill the rank that prints as soon as another has ended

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


Nproc = Annotated[int | None, typer.Option(metavar="N", min=1, help="Processes to start on this host.")]


@app.command()
def train(
    source: Annotated[
        str | None, typer.Argument(metavar="SOURCE", help="A YAML file, or a preset such as classification/small.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value]...", help="Settings that replace the source's.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run folder, or a URL such as s3://bucket/run.")
    ] = None,
    nproc: Nproc = None,
    stop_at: Annotated[int | None, typer.Option(metavar="STEP", min=0, help="Save and exit 75 at this step.")] = None,
    max_restarts: Annotated[
        int, typer.Option(metavar="N", min=0, help="Restart from the last checkpoint after a failure.")
    ] = 0,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume although settings that alter the result have changed.")
    ] = False,
    reset_optimizer: Annotated[
        bool, typer.Option("--reset-optimizer", help="Resume with fresh optimiser state.")
    ] = False,
) -> None:
    """Train, or resume the run in DIR.

    Exit status: 0 finished; 2 bad settings or input; 75 stopped early and saved; 1 any other failure.
    """
    started = time.monotonic()
    stop_request.listen_from_now_on()  # so that an early signal also ends in a clean stop
    from samestep.cli import sagemaker, train

    flags = (nproc, stop_at, max_restarts, accept_changes, reset_optimizer)
    arguments = train.Arguments(source, overrides or [], out, *flags, started)
    platform = SageMaker.detect()
    sys.exit(train.train(arguments) if platform is None else sagemaker.train_on_sagemaker(platform, arguments))


@app.command()
def doctor(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="A run folder or URL to try.")] = None,
    nproc: Nproc = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave the GPUs alone.")] = False,
) -> None:
    """Check a cluster: start it as you would start `train`."""
    from samestep.cli.doctor import doctor

    sys.exit(doctor(out, nproc, "cpu" if cpu else "auto"))


def main() -> None:
    arguments = sys.argv[1:]
    if (platform := SageMaker.detect()) is not None:
        arguments = platform.without_toolkit_arguments(arguments)
    for recipe in recipes_with_commands() if arguments[:1] != ["train"] else ():
        app.add_typer(importlib.import_module(f"samestep.recipes.{recipe}.commands").app, name=recipe)
    try:
        app(arguments, prog_name="samestep")
    except (InputError, RunError, SampleError) as error:
        if not any(os.environ.get(name, "0") != "0" for name in _LOCAL_RANKS):  # once for each host
            print_error(str(error))
        else:
            time.sleep(_PRINTING_SECONDS)
        sys.exit(exit_status(error))
