"""Passes over a data folder outside a run: filling the cache, and forecasting with a saved model."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.data import DataLoader

import samestep
from samestep.recipes.forecasting import submission
from samestep.recipes.forecasting.batch import Batch, collate, to_device
from samestep.recipes.forecasting.dataset import Scenes
from samestep.recipes.forecasting.model_file import published
from samestep.recipes.forecasting.pictures import draw_scene
from samestep.recipes.forecasting.source import Source, Split
from samestep.recipes.forecasting.task import Forecasting
from samestep.recipes.forecasting.versions import AV1, VERSIONS

_SCENES_FOR_A_WORKER = 200  # fewer are done before it has started


class _Work:
    """Expected errors are handed back as values, since a loader would bury them in a traceback."""

    def __init__(self, function: Callable[[Sequence[int]], Any]) -> None:
        self._function = function

    def __getitem__(self, indices: Sequence[int]) -> Any:
        try:
            return self._function(indices)
        except (samestep.InputError, samestep.RunError, samestep.SampleError) as error:
            return error


def _unchanged(result: Any) -> Any:
    return result


def _in_parts(
    function: Callable[[Sequence[int]], Any], indices: Sequence[int], size: int, workers: int | None, title: str
) -> Iterator[Any]:
    """The function's result for each `size` indices, in order, under a progress bar."""
    if sys.platform != "linux":  # workers must be forked
        workers = 0
    elif workers is None:
        workers = min(len(os.sched_getaffinity(0)), len(indices) // _SCENES_FOR_A_WORKER)
    parts = [indices[start : start + size] for start in range(0, len(indices), size)]
    work: Any = _Work(function)
    context = "fork" if workers else None
    # Started before the bar, whose thread must not hold a lock during the fork.
    results = iter(
        DataLoader(
            work, None, sampler=parts, num_workers=workers, collate_fn=_unchanged, multiprocessing_context=context
        )
    )
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        bar = progress.add_task(title, total=len(indices))
        for part, result in zip(parts, results, strict=True):
            if isinstance(result, Exception):
                raise result
            yield result
            progress.advance(bar, len(part))


def fill_cache(source: Source, split: Split, workers: int | None) -> list[samestep.SampleError]:
    """Goes on past scenes that cannot be read, and returns their errors."""

    def fill(indices: Sequence[int]) -> list[samestep.SampleError]:
        errors = []
        for index in indices:
            try:
                source.read(split, index, must_cache=True)
            except samestep.SampleError as error:
                errors.append(error)
        return errors

    return [error for part in _in_parts(fill, range(len(split.entries)), 32, workers, split.name) for error in part]


def scenes_for(task: Forecasting, data: Path, split: str, maps: Path | None, cache: Path | None) -> Scenes:
    """A split, preprocessed as the model's training data was."""
    design = task.design
    source = Source(data, (split,), maps=maps, use_map=design.uses_map, cache_folder=cache)
    if source.version.name != design.version:
        title = VERSIONS[design.version].title
        raise samestep.InputError(f"The model is for {title}, but {data} holds {source.version.title}.")
    if design.uses_map and not source.has_map:
        raise samestep.InputError(f"The model was trained with maps, but {data} has none. Name them with --maps.")
    return Scenes(source, split, design, needs_future=False)


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise samestep.InputError("--device cuda: PyTorch finds no CUDA device here.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _batches(scenes: Scenes, indices: Sequence[int], size: int, workers: int | None) -> Iterator[Batch]:
    return _in_parts(lambda part: collate([scenes[i] for i in part]), indices, size, workers, scenes.split.name)


@torch.no_grad()
def submit(
    task: Forecasting, scenes: Scenes, out: Path, multi_actor: bool, batch_size: int, workers: int | None
) -> None:
    split, device = scenes.split, next(task.parameters()).device
    if split.version == AV1:
        if multi_actor:
            raise samestep.InputError("--multi-actor is for Argoverse 2. Argoverse 1 scores only the agent.")
        if odd := [split.tracks_file(i) for i in range(len(scenes)) if not split.scene_id(i).isdecimal()]:
            raise samestep.InputError(f"A submission names each scene by its number, and {odd[0]} has none.")
    predictions = (
        task.predict(to_device(b, device)) for b in _batches(scenes, range(len(scenes)), batch_size, workers)
    )
    with published(out) as file:
        if split.version == AV1:
            submission.write_av1(file, predictions)
        else:
            submission.write_av2(file, predictions, multi_actor)


@torch.no_grad()
def draw(task: Forecasting, scenes: Scenes, out: Path, scene_ids: list[str], count: int) -> int:
    """Draws the named scenes, or else the first `count`, and returns how many."""
    known = {scenes.split.scene_id(index): index for index in range(len(scenes))}
    if unknown := [scene_id for scene_id in scene_ids if scene_id not in known]:
        raise samestep.InputError(f"There is no scene {unknown[0]} in {scenes.split.folder}.")
    indices = [known[scene_id] for scene_id in scene_ids] or list(known.values())[:count]
    for batch in _batches(scenes, indices, 1, 0):
        with published(out / f"{batch.scene_ids[0]}.png") as file:
            draw_scene(batch, task.net(batch), 0).save(file, "PNG")
    return len(indices)
