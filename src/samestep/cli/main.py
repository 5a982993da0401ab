"""The commands and their flags. Nothing heavy is imported until a command needs it."""

import contextlib
import importlib
import os
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from samestep.config.presets import preset_names, recipes_with_commands
from samestep.errors import FAILED, FINISHED, InputError, RunError, SampleError, exit_status
from samestep.fileio.streams import fill_closed_descriptors
from samestep.launch.sagemaker import SageMaker
from samestep.logs.console import print_error
from samestep.processes import stop_request
from samestep.version import __version__

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_PRINTING_SECONDS = 1.0  # a launcher may kill the rank that prints as soon as another has ended

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
graph = typer.Typer(help="Look at a config of the graph recipe.", no_args_is_help=True, rich_markup_mode=None)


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


def _complete_preset(incomplete: str) -> list[str]:
    return [name for name in preset_names() if name.startswith(incomplete)]


def _complete_setting(incomplete: str) -> list[str]:
    from samestep.config.reference import dotted_keys

    return [f"{key}=" for key in dotted_keys() if key.startswith(incomplete)]


Which = StrEnum("Which", ["last", "best", "ema"])
Device = StrEnum("Device", ["auto", "cpu", "cuda"])
Table = StrEnum("Table", ["csv", "json"])
Format = StrEnum("Format", ["safetensors", "pth", "onnx", "folder"])

_SOURCE = typer.Argument(
    metavar="SOURCE", help="A YAML file, or a preset such as classification/small.", autocompletion=_complete_preset
)
Source = Annotated[str, _SOURCE]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[key=value]...", help="Settings that replace the config's.", autocompletion=_complete_setting
    ),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run folder.")]
Nproc = Annotated[int | None, typer.Option(metavar="N", min=1, help="Processes to start on this host.")]
Weights = Annotated[Which | None, typer.Option(help="By default, the last of the kind that the run evaluates.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")]


@app.command()
def train(
    source: Annotated[str | None, _SOURCE] = None,
    overrides: Overrides = None,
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
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Only try a few steps, an evaluation, a save and a resume. Nothing is kept.")
    ] = False,
) -> None:
    """Train, or resume the run in DIR.

    Exit status: 0 finished; 2 bad settings or input; 75 stopped early and saved; 1 any other failure.
    """
    started = time.monotonic()
    stop_request.listen_from_now_on()  # so that an early signal also ends in a clean stop
    from samestep.cli import train
    from samestep.cli.smoke import smoke_test

    flags = (nproc, stop_at, max_restarts, accept_changes, reset_optimizer)
    arguments = train.Arguments(source, overrides or [], out, *flags, started, smoke)
    if (platform := SageMaker.detect()) is None:
        sys.exit(smoke_test(arguments) if smoke else train.train(arguments))
    if smoke:
        raise InputError("--smoke leaves no model, which SageMaker expects of a job. Run it before you launch one.")
    from samestep.cli.sagemaker import train_on_sagemaker

    sys.exit(train_on_sagemaker(platform, arguments))


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    weights: Weights = None,
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="Other data, for options.val_data or else options.data.")
    ] = None,
    nproc: Nproc = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each sample's result, as CSV or JSON.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Evaluate a run's weights, and print the values as JSON."""
    from samestep.cli.evaluate import evaluate
    from samestep.runs.saved_run import SavedRun

    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the values
        sys.exit(evaluate(SavedRun(run), overrides or [], weights and weights.value, data, nproc, out, overwrite))


@app.command()
def predict(
    run: Run,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="INPUT... [key=value]...", help="Files or folders, and the recipe's options."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="The table's file, or the folder for pictures and the like.")
    ] = None,
    table: Annotated[Table | None, typer.Option("--format", help="By default CSV, unless --out ends in .json.")] = None,
    weights: Weights = None,
    device: Annotated[Device, typer.Option(help="Where the model runs.")] = Device.auto,
    overwrite: Overwrite = False,
) -> None:
    """Use a run's model on files. The status is 2 if any could not be read."""
    from samestep.runs.saved_run import SavedRun

    saved = SavedRun(run)
    from samestep.cli.serving import predict

    sys.exit(
        predict(saved, inputs or [], out, table and table.value, weights and weights.value, device.value, overwrite)
    )


@app.command()
def export(
    run: Run,
    options: Annotated[list[str] | None, typer.Argument(metavar="[key=value]...", help="The recipe's options.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="By default, in RUN/export.")] = None,
    kind: Annotated[Format | None, typer.Option("--format", help="By default as --out ends, or safetensors.")] = None,
    weights: Weights = None,
    blend: Annotated[str | None, typer.Option(metavar="RUN", help="Mix in the weights of this run.")] = None,
    alpha: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share of the --blend run; by default 0.5.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a run's model for other tools."""
    from samestep.runs.saved_run import SavedRun

    if alpha is not None and blend is None:
        raise InputError("--alpha is the share of a second run. Name that with --blend RUN.")
    saved, second = SavedRun(run), (SavedRun(blend), 0.5 if alpha is None else alpha) if blend else None
    from samestep.cli.serving import export

    print(export(saved, options or [], out, kind and kind.value, weights and weights.value, second, overwrite))


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, live or ended.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, report.html in the first run.")] = None,
) -> None:
    """Write one HTML page about one or more runs."""
    from samestep.runs.report_page import write_report
    from samestep.runs.saved_run import SavedRun

    print(write_report([SavedRun(run) for run in runs], out))


@app.command()
def diff(a: Annotated[str, typer.Argument(metavar="A")], b: Annotated[str, typer.Argument(metavar="B")]) -> None:
    """Compare two runs: status 0 if they are equal, 1 if not."""
    from samestep.runs import comparison
    from samestep.runs.saved_run import SavedRun

    runs = SavedRun(a), SavedRun(b)
    found = comparison.compare(*runs)
    print(comparison.describe(*runs, found))
    sys.exit(FINISHED if found.is_equal else FAILED)


@app.command()
def replay(
    run: Run,
    step: Annotated[int, typer.Option(metavar="N", min=1, help="As metrics.jsonl counts it.")],
    overrides: Overrides = None,
    exact: Annotated[bool, typer.Option("--exact", help="This very step, even if its line is a mean.")] = False,
    phase: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the worst.")] = None,
    detect_anomaly: Annotated[
        bool, typer.Option("--detect-anomaly", help="Stop at the first operation that is not finite.")
    ] = False,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger on the worst micro-batch.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the batch here, for torch.load.")] = None,
    nproc: Nproc = None,
    overwrite: Overwrite = False,
) -> None:
    """Take a run's step again, and show which samples and layers made it what it was."""
    from samestep.cli.replay import Wishes, replay
    from samestep.runs.saved_run import SavedRun

    wishes = Wishes(step, exact, phase, detect_anomaly, pdb, out)
    sys.exit(replay(SavedRun(run), overrides or [], wishes, nproc, overwrite))


@app.command()
def verify(
    source: Source,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(metavar="N", min=2, help="Enough for every phase to have begun.")] = 4,
    val_samples: Annotated[int, typer.Option(metavar="N", min=1, help="Taken from each validation set.")] = 24,
) -> None:
    """Try whether the promises hold for a task: status 0 or 1."""
    from samestep.cli.verify import verify

    sys.exit(verify(source, overrides or [], steps, val_samples))


@app.command("lr-find")
def lr_find(
    source: Source,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The plot, as SVG.")] = Path("lr-find.svg"),
    lowest: Annotated[float, typer.Option("--from", metavar="RATE", help="The first step's rate.")] = 1e-6,
    highest: Annotated[float, typer.Option("--to", metavar="RATE", help="The last step's rate.")] = 10.0,
    steps: Annotated[int, typer.Option(metavar="N", min=10, help="Fewer are taken if the loss diverges.")] = 100,
    phase: Annotated[str | None, typer.Option(metavar="NAME", help="Raise this phase's rate alone.")] = None,
    nproc: Nproc = None,
    overwrite: Overwrite = False,
) -> None:
    """Raise the learning rate step by step, and plot the loss."""
    from samestep.cli.lr_find import Sweep, find_rate

    with contextlib.redirect_stdout(sys.stderr):
        sys.exit(find_rate(source, overrides or [], Sweep(lowest, highest, steps, phase, out), nproc, overwrite))


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if need be.")] = Path()) -> None:
    """Write a working task and its config, to start from."""
    from samestep.cli.starting import write_starter

    print(*write_starter(folder), sep="\n")


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", autocompletion=_complete_preset)] = None,
) -> None:
    """List the presets, or print one to copy."""
    from samestep.cli.starting import list_presets, read_preset

    print(list_presets() if name is None else read_preset(name), end="")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a config, for editors."""
    from samestep.config.reference import json_schema

    print(json_schema(), end="")


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def compat(context: typer.Context) -> None:
    """Train with the flags of one of five public scripts."""
    stop_request.listen_from_now_on()
    from samestep.cli.compat import compat

    sys.exit(compat(context.args))


@app.command()
def doctor(
    out: Annotated[str | None, typer.Option(metavar="DIR", help="A run folder or URL to try.")] = None,
    nproc: Nproc = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave the GPUs alone.")] = False,
) -> None:
    """Check a cluster: start it as you would start `train`."""
    from samestep.cli.doctor import doctor

    sys.exit(doctor(out, nproc, "cpu" if cpu else "auto"))


@graph.command()
def show(source: Source, overrides: Overrides = None) -> None:
    """Check the graph, and print it."""
    from samestep.cli.starting import show_graph

    print(show_graph(source, overrides or []))


def main() -> None:
    fill_closed_descriptors()
    arguments = sys.argv[1:]
    if (platform := SageMaker.detect()) is not None and arguments[:1] != ["compat"]:
        arguments = platform.without_toolkit_arguments(arguments)
    app.add_typer(graph, name="graph")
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
