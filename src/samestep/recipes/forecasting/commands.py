"""`samestep forecasting ...`. PyTorch is imported only once a command runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import samestep

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Argoverse: caches, submissions and pictures.")

_MOST_ERRORS_SHOWN = 20


class SplitName(StrEnum):
    train = "train"
    val = "val"
    test = "test"


class Form(StrEnum):
    raw = "raw"
    bezier = "bezier"
    monomial = "monomial"


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


Model = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, whose best weights are used, or a model file.")
]
Data = Annotated[Path | None, typer.Option(metavar="DIR", help="The data folder. By default, the run's.")]
Maps = Annotated[Path | None, typer.Option(metavar="DIR", help="Argoverse 1's maps, if not in the data folder.")]
Workers = Annotated[int | None, typer.Option(metavar="N", min=0, help="Reading processes. By default, one a core.")]


def _folders(model: Path, data: Path | None, maps: Path | None) -> tuple[Path, Path | None]:
    """The data and the maps: as given, or as the run had them."""
    from ruamel.yaml import YAML, YAMLError

    if data is not None:
        return data, maps
    config = (model if model.is_dir() else model.parent) / "config.yaml"
    try:
        options: dict[str, Any] = YAML(typ="safe").load(config)["options"]
        return Path(options["data"]), maps or (Path(options["maps"]) if options.get("maps") else None)
    except (OSError, YAMLError, KeyError, TypeError):
        raise samestep.InputError(f"No run's config.yaml says where the data of {model} is. Give --data.") from None


@app.command()
def cache(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The folder that holds train/, val/ and test/.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The cache: what a run takes as options.cache.")],
    maps: Maps = None,
    use_map: Annotated[bool, typer.Option(help="As options.use_map.")] = True,
    workers: Workers = None,
) -> None:
    """Preprocess every scene ahead of a run, and name those that cannot be read."""
    from samestep.recipes.forecasting.offline import fill_cache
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
def submit(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="HDF5 for Argoverse 1, parquet for Argoverse 2.")],
    data: Data = None,
    split: Annotated[SplitName, typer.Option(help="The scenes to forecast.")] = SplitName.test,
    multi_actor: Annotated[
        bool, typer.Option("--multi-actor", help="Argoverse 2: all scored tracks, not only the focal one.")
    ] = False,
    maps: Maps = None,
    cache: Annotated[Path | None, typer.Option(metavar="DIR", help="A cache of preprocessed scenes.")] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Scenes at a time.")] = 8,
    device: Annotated[Device, typer.Option(help="Where the network runs.")] = Device.auto,
    workers: Workers = None,
) -> None:
    """Write a leaderboard's submission file."""
    from samestep.recipes.forecasting import model_file, offline

    file = model_file.find_model(model)
    task = model_file.load_model(file).to(offline.choose_device(device))
    data, maps = _folders(model, data, maps)
    scenes = offline.scenes_for(task, data, split.value, maps, cache)
    offline.submit(task, scenes, out, multi_actor, batch_size, workers)
    print(f"Wrote {out}: the forecasts of {file} for all {len(scenes):,} of the {split.value} scenes.")


@app.command()
def draw(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the pictures.")],
    data: Data = None,
    split: Annotated[SplitName, typer.Option(help="Where the scenes are.")] = SplitName.val,
    scene: Annotated[list[str] | None, typer.Option(metavar="ID", help="A scene to draw; may be repeated.")] = None,
    count: Annotated[int, typer.Option(metavar="N", min=1, help="Without --scene, draw the first N.")] = 8,
    maps: Maps = None,
) -> None:
    """Draw scenes with their lanes, history, truth and six forecasts."""
    from samestep.recipes.forecasting import model_file, offline

    task = model_file.load_model(model_file.find_model(model))
    data, maps = _folders(model, data, maps)
    drawn = offline.draw(task, offline.scenes_for(task, data, split.value, maps, None), out, scene or [], count)
    print(f"Drew {drawn:,} of the {split.value} scenes into {out}.")


@app.command()
def import_weights(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="Such as simpl_av1_ckpt.tar.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    output: Annotated[Form | None, typer.Option(help="A curve is taken for a Bézier unless this says so.")] = None,
) -> None:
    """Convert a checkpoint of SIMPL's own script. This has never been tried on the published files."""
    from samestep.recipes.forecasting import model_file, upstream
    from samestep.recipes.forecasting.versions import VERSIONS

    task = upstream.import_weights(checkpoint, None if output is None else output.value)
    model_file.save_model(task, out)
    print(f"Wrote {out}: {VERSIONS[task.design.version].title}, options.output={task.design.output}.")
