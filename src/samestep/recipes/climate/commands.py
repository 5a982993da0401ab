"""`samestep climate ...`. Every command of samestep loads this file, so it imports nothing heavy at the top."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

import samestep
from samestep.recipes.climate import layout

app = typer.Typer(help="Prepare data for the climate recipe.", no_args_is_help=True, rich_markup_mode=None)


@contextlib.contextmanager
def _writing(folder: Path, label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows progress on a terminal, and explains a failure to write."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task(label, total=None)
            yield lambda done, total: progress.update(bar, completed=done, total=total)
    except OSError as error:
        raise samestep.RunError(f"Cannot write to {folder}: {error.strerror or error}.") from None


@app.command()
def stats(
    data: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that holds train/.")],
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="Processes that read the files.")] = 1,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the stats.h5 that is there.")] = False,
) -> None:
    """Write DIR/stats.h5 from the training samples."""
    from samestep.recipes.climate.stats import write_stats

    target = data / layout.STATS_FILE
    if target.exists() and not overwrite:
        raise samestep.InputError(f"{target} exists. To replace it, add --overwrite.")
    with _writing(data, "Reading") as report:
        try:
            count = write_stats(data, workers, report)
        except samestep.SampleError as error:
            raise samestep.InputError(f"{error}.\nMend the file, or move it out of train/.") from None
    print(f"Wrote {target} from {count:,} training samples.")


@app.command()
def synthesize(
    data: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    train: Annotated[int, typer.Option(metavar="N", min=1, help="Training samples.")] = 256,
    validation: Annotated[int, typer.Option(metavar="N", min=1, help="Validation samples.")] = 32,
    height: Annotated[int, typer.Option(metavar="N", min=16, help="A multiple of 16; the real data has 768.")] = 64,
    width: Annotated[int, typer.Option(metavar="N", min=16, help="A multiple of 16; the real data has 1152.")] = 96,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The same seed writes the same samples.")] = 0,
) -> None:
    """Write a small made-up data set in the real format, with its stats.h5."""
    from samestep.recipes.climate.synthetic import write_set

    if height % layout.SIZE_MULTIPLE or width % layout.SIZE_MULTIPLE:
        raise samestep.InputError(f"--height and --width must be multiples of 16, and not {height} and {width}.")
    with _writing(data, "Writing") as report:
        if data.exists() and (not data.is_dir() or any(data.iterdir())):
            raise samestep.InputError(
                f"{data} is in use. Name a new or empty folder, so that no real data is mixed in."
            )
        write_set(data, {"train": train, "validation": validation}, (height, width), seed, report)
    print(f"Wrote {train:,} training and {validation:,} validation samples of made-up weather to {data}.")
