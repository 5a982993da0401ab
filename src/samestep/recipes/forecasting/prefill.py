"""Filling the cache ahead of a run."""

import os
import sys

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.utils.data import DataLoader

import samestep
from samestep.recipes.forecasting.source import Source
from samestep.recipes.forecasting.splits import Split

_SCENES_FOR_A_WORKER = 200  # fewer are done before it has started
_SCENES_AT_A_TIME = 32


class _Filling:
    """Expected errors are handed back as values, since a loader would bury them in a traceback."""

    def __init__(self, source: Source, split: Split) -> None:
        self._source, self._split = source, split

    def __len__(self) -> int:
        return len(self._split.entries)

    def __getitem__(self, index: int) -> Exception | None:
        try:
            self._source.read(self._split, index, must_cache=True)
        except (samestep.RunError, samestep.SampleError) as error:
            return error
        return None


def fill_cache(source: Source, split: Split, workers: int | None) -> list[samestep.SampleError]:
    """Goes on past scenes that cannot be read, and returns their errors."""
    if sys.platform != "linux":  # workers must be forked
        workers = 0
    elif workers is None:
        workers = min(len(os.sched_getaffinity(0)), len(split.entries) // _SCENES_FOR_A_WORKER)
    loader: DataLoader = DataLoader(
        _Filling(source, split),  # type: ignore[arg-type]
        _SCENES_AT_A_TIME,
        num_workers=workers,
        collate_fn=list,
        multiprocessing_context="fork" if workers else None,
    )
    parts, errors = iter(loader), []  # started before the bar, whose thread must not hold a lock during the fork
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        bar = progress.add_task(split.name, total=len(split.entries))
        for part in parts:
            for error in filter(None, part):
                if not isinstance(error, samestep.SampleError):
                    raise error
                errors.append(error)
            progress.advance(bar, len(part))
    return errors
