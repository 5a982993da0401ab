"""Reading one batch from a data set, and what becomes of a sample that cannot be read."""

import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.data.batches import collate, map_tensors
from samestep.data.current_step import at_step
from samestep.data.indexed import IndexedData, SourceError
from samestep.errors import InputError, RunError, SampleError, describe
from samestep.randomness import derive, seed_generators

_MOST_REPLACEMENTS = 200
# What damaged data raises. Anything else is more likely a fault in the code, and keeps its traceback.
_DATA_FAULTS = (SampleError, OSError, EOFError, ValueError, RuntimeError)


def _is_table(dataset: Any) -> bool:
    """Whether one lookup in each of its tensors gives what collating its samples would."""
    return type(dataset) is torch.utils.data.TensorDataset and all(
        type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
        for tensor in dataset.tensors
    )


class Request(NamedTuple):
    key: tuple[int | str, ...]
    """Where in the run the batch stands; it seeds the reading."""
    indices: list[int]
    step: int = 0


class BadSample(NamedTuple):
    dataset: str
    number: int
    file: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.dataset} sample {self.number}" + (f" ({self.file})" if self.file else "") + f": {self.reason}"


@dataclass
class Loaded:
    batch: Any
    indices: list[int]
    """The samples that it really holds."""
    bad: list[BadSample]
    failure: Exception | None = None

    def pin_memory(self) -> "Loaded":
        """Called by the loader, whose own way passes over dataclasses."""
        own = getattr(self.batch, "pin_memory", None)
        return Loaded(
            own() if own else map_tensors(self.batch, torch.Tensor.pin_memory), self.indices, self.bad, self.failure
        )


@dataclass
class BatchReader:
    """Runs in the training process or in a loader worker, with the same result."""

    dataset: Any
    name: str
    collate: Callable[[list[Any]], Any] | None
    seed: int
    skip_bad: bool
    replacement: Callable[[int, int], int] | None
    """From a bad sample and a draw to another sample. Training keeps its batch size; validation leaves it out."""

    def __getitem__(self, request: Request) -> Loaded:
        try:
            return self.read(request)
        except Exception as error:
            if torch.utils.data.get_worker_info() is None:
                raise
            # As text: the loader would bury an expected error in its traceback, and not every exception pickles.
            return Loaded(None, [], [], (InputError if isinstance(error, InputError) else RunError)(describe(error)))

    def read(self, request: Request) -> Loaded:
        if self.collate is None and request.indices and _is_table(self.dataset):
            rows = torch.from_numpy(np.array(request.indices, np.int64))
            batch = tuple(tensor.index_select(0, rows) for tensor in self.dataset.tensors)
            return Loaded(batch, request.indices, [])
        with at_step(request.step):
            samples, indices, bad = self._read_at_once(request) or self._read_one_by_one(request)
            return Loaded((self.collate or collate)(samples) if indices else None, indices, bad)

    def _read_at_once(self, request: Request) -> tuple[list[Any], list[int], list[BadSample]] | None:
        if not getattr(self.dataset, "__getitems__", None):
            return None
        seed_generators(self.seed, *request.key)
        try:
            return self.dataset.__getitems__(request.indices), request.indices, []
        except SourceError:
            raise
        except Exception:
            return None  # read again one by one, to learn which sample it was

    def _read_one_by_one(self, request: Request) -> tuple[list[Any], list[int], list[BadSample]]:
        seed_generators(self.seed, *request.key)
        dataset, samples = self.dataset, []
        try:
            for index in request.indices:
                samples.append(dataset[index])
            return samples, request.indices, []
        except Exception as error:
            first_error = error  # handled outside, or each later error would name it as its context
        return self._read_on(request, samples, first_error)

    def _read_on(
        self, request: Request, samples: list[Any], first_error: Exception | None
    ) -> tuple[list[Any], list[int], list[BadSample]]:
        """From the sample that has failed."""
        indices, bad = request.indices[: len(samples)], []
        for place, index in enumerate(request.indices[len(samples) :], len(samples)):
            attempt = 0
            while True:
                try:
                    if (earlier := first_error) is not None:
                        first_error = None
                        raise earlier
                    samples.append(self.dataset[index])
                    indices.append(index)
                    break
                except (InputError, SourceError, MemoryError):
                    raise
                except Exception as error:
                    if not self.skip_bad:
                        raise self._stop(index, error) from None
                    bad.append(self._note(index, error))
                if self.replacement is None:
                    break
                attempt += 1
                if attempt == _MOST_REPLACEMENTS:
                    raise RunError(
                        f"{attempt} samples in a row cannot be read, too many for bad_samples=skip: {bad[-1]}"
                    )
                index = self.replacement(index, derive(self.seed, *request.key, "replace", place, attempt)[0])
        return samples, indices, bad

    def _note(self, index: int, error: Exception) -> BadSample:
        reason = error.reason if isinstance(error, SampleError) else f"{type(error).__name__}: {error}"
        named = error.filename if isinstance(error, SampleError | OSError) else None
        return BadSample(self.name, index, str(named) if named else file_of(self.dataset, index), reason)

    def _stop(self, index: int, error: Exception) -> RunError:
        text = f"Cannot read {self._note(index, error)}\n"
        if not isinstance(error, _DATA_FAULTS):
            text += "".join(traceback.format_exception(error))
        elif not isinstance(error, SampleError):
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if "site-packages" not in frame.filename and frame.filename != __file__]
            text += "Raised at {0.filename}, line {0.lineno}.\n".format((own or frames)[-1])
        return RunError(text + "Mend the sample, or set bad_samples=skip to train without it.")


def refuse_known_fault(dataset: IndexedData, name: str) -> None:
    """What the indexing has found must not wait for its step."""
    if (index := dataset.first_fault()) is not None:
        try:
            BatchReader(dataset, name, list, 0, skip_bad=False, replacement=None).read(Request((), [index]))
        except RunError as error:
            raise InputError(str(error)) from None


def file_of(dataset: Any, index: int) -> str | None:
    """Data sets of files mostly keep their list under one of these names."""
    if isinstance(dataset, IndexedData):
        return dataset.locate(index)
    if isinstance(dataset, torch.utils.data.Subset):
        return file_of(dataset.dataset, int(dataset.indices[index]))
    if callable(own := getattr(dataset, "file_of", None)):
        return str(own(index))
    for name in ("samples", "files", "paths"):
        listing = getattr(dataset, name, None)
        if isinstance(listing, list | tuple) and len(listing) == len(dataset):
            entry = listing[index]
            entry = entry[0] if isinstance(entry, tuple | list) and entry else entry
            if isinstance(entry, os.PathLike) or (isinstance(entry, str) and os.sep in entry and len(entry) < 4096):
                return str(entry)
    return None
