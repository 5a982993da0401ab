"""`samestep forecasting ...`. PyTorch is imported only once a command runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import samestep

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Argoverse's cache, and SIMPL's checkpoints.")

_MOST_ERRORS_SHOWN = 20


class Form(StrEnum):
    raw = "raw"
    bezier = "bezier"
    monomial = "monomial"


@app.command()
def cache(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The folder that holds train/, val/ and test/.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The cache: what a run takes as options.cache.")],
    maps: Annotated[Path | None, typer.Option(metavar="DIR", help="As options.maps.")] = None,
    use_map: Annotated[bool, typer.Option(help="As options.use_map.")] = True,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Reading processes. By default, one a core.")
    ] = None,
) -> None:
    """Preprocess every scene ahead of a run, and name those that cannot be read."""
    from samestep.recipes.forecasting.prefill import fill_cache
    from samestep.recipes.forecasting.source import Source

    source = Source(data, maps=maps, use_map=use_map, cache_folder=out)
    errors = [error for split in source.splits.values() for error in fill_cache(source, split, workers)]
    done = sum(len(split.entries) for split in source.splits.values()) - len(errors)
    print(f"{done:,} {source.version.title} scenes are in {out}{'' if source.has_map else ', without maps'}.")
    if errors:
        lines = "".join(f"\n  {error}" for error in errors[:_MOST_ERRORS_SHOWN])
        more = f"\n  and {len(errors) - _MOST_ERRORS_SHOWN:,} more" if len(errors) > _MOST_ERRORS_SHOWN else ""
        raise samestep.InputError(f"{len(errors):,} of the scenes cannot be read:{lines}{more}")


@app.command()
def import_weights(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="Such as simpl_av1_ckpt.tar.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    output: Annotated[Form | None, typer.Option(help="A curve is taken for a Bézier unless this says so.")] = None,
) -> None:
    """Make a run folder from a checkpoint of SIMPL's own script. This was never tried on the published files."""
    from samestep.recipes.forecasting import upstream
    from samestep.recipes.forecasting.versions import VERSIONS

    task = upstream.import_weights(checkpoint, None if output is None else output.value)
    upstream.write_run(task, out)
    print(f"Wrote {out}: {VERSIONS[task.design.version].title}, options.output={task.design.output}.")
