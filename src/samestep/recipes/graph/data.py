"""The data sets of a graph: which there are, what names they give, and how samples become a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.recipes.graph import entries
from samestep.recipes.graph.checking import checked_value, named, parameters_of
from samestep.recipes.graph.entries import DatasetEntry, OutKey
from samestep.recipes.graph.lengths import ON_HOST, host_copies
from samestep.recipes.graph.part_spec import PartSpec, read_part
from samestep.recipes.graph.wiring import read_outputs

COUNTERS = "counters"
_SUPPLIED = ("data", "training", "train_data", "hold_out")
_MOST_PROBES = 64


@dataclass(frozen=True)
class DatasetSpec:
    part: PartSpec
    out: OutKey
    supplied: dict[str, Any]
    folder_key: str

    @property
    def declared_names(self) -> list[str] | None:
        """As far as they are known without the data."""
        gives = getattr(self.part.factory, "gives", ())
        gives = list(gives) if isinstance(gives, Sequence) else []
        return gives or None if self.out is None else list(read_outputs(self.out, gives, None, "").names)

    def make(self) -> "Samples":
        declared = named(parameters_of(self.part.factory))
        supplied = {}
        for name, value in self.supplied.items():
            if name not in declared or (name in self.part.arguments and (value is None or name != "data")):
                continue
            if value is not None:
                wants_text = isinstance(value, Path) and declared[name].annotation is str
                given = str(value) if wants_text else value
                supplied[name] = checked_value(declared[name].annotation, given, self.folder_key)
            elif declared[name].default is declared[name].empty:
                text = "this is needed. Add it to the config, or give options.data=FOLDER."
                raise samestep.InputError(text, key="options.data")
        return Samples(self.part.make(_no_network, **supplied), self.out, self.part.key)


def _no_network(name: str) -> Any:
    raise AssertionError("a data set is read with no networks to name")


def read_datasets(options: Mapping[str, Any]) -> tuple[DatasetSpec, dict[str, DatasetSpec]]:
    """The training set, and the validation sets by name. A single one has the empty name."""
    if options.get("dataset") is None:
        raise samestep.InputError("this is needed, such as {type: my_data.py:MyDataset}.", key="options.dataset")
    data, val_data, val_keys = options.get("data"), options.get("val_data"), options.get("val_dataset")
    keys = entries.as_mapping(options["dataset"], "options.dataset")
    own = entries.as_mapping({} if val_keys is None else val_keys, "options.val_dataset")
    # Either entry may name its folder itself.
    train_data = data or keys.get("data")
    hold_out = val_data is None and val_keys is not None and own.get("data") is None
    both = {"train_data": train_data, "hold_out": hold_out}
    train = _read_dataset(keys, "options.dataset", {**both, "data": data, "training": True}, "options.data")
    if val_data is None and val_keys is None:
        return train, {}
    keys = keys | own if own.get("type", keys.get("type")) == keys.get("type") else own
    val = {}
    for name, folder in (val_data if isinstance(val_data, Mapping) else {"": val_data}).items():
        supplied = {**both, "data": train_data if hold_out else folder, "training": False}
        val[name] = _read_dataset(keys, "options.val_dataset", supplied, "options.val_data" if folder else None)
    if hold_out:
        _check_same_share(train.part, val[""].part)
    return train, val


def _check_same_share(*sets: PartSpec) -> None:
    """Each set makes the cut by itself, so with two shares some files would be in both, or in neither."""
    if all(part.takes("val_share") for part in sets):
        train, val = (part.value_of("val_share") for part in sets)
        if train != val:
            raise samestep.InputError(
                f"the training set holds out {train} of the files, and this takes {val}. Give both the same share.",
                key="options.val_dataset.val_share",
            )


def _read_dataset(given: Mapping[str, Any], key: str, supplied: dict[str, Any], folder_key: str | None) -> DatasetSpec:
    entry, rest = entries.split(DatasetEntry, given, key)
    part = read_part("datasets", rest, key, (), own_keys=["out"], supplied=_SUPPLIED)
    if folder_key and supplied["data"] is not None and not part.takes("data"):
        text = f"the data set '{part.type_name}' has no parameter 'data' to take this folder."
        raise samestep.InputError(text, key=folder_key)
    return DatasetSpec(part, entry.out, supplied, folder_key or "options.data")


class Sample(dict[str, Any]):
    """It carries its data set's own way to make a batch, since a job has one `collate` for all its sets."""

    collate: Callable[[list[Any]], Any] | None = None


class Samples:
    """A data set whose samples are given their state names."""

    def __init__(self, dataset: Any, out: OutKey, key: str) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            text = f"a data set needs __len__ and __getitem__, and this gives a {type(dataset).__name__}."
            raise samestep.InputError(text, key=key)
        self.dataset = dataset
        self._key = key
        self._outputs = None if out is None else read_outputs(out, getattr(dataset, "gives", ()), None, key)
        sample = self._first_readable()
        self.has_counters = COUNTERS in sample
        declared = () if out is not None else getattr(dataset, "gives", ())
        names = declared or collate([sample], trim=False)
        self.names = [name for name in names if name != COUNTERS and not str(name).endswith(ON_HOST)]

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)  # such as the list of files, by which the engine names a bad one

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Sample:
        given = self.dataset[index]
        if self._outputs is None and not isinstance(given, Mapping):
            text = f"a sample is a {type(given).__name__}, not a dict. Name its parts, as in 'out: [image, label]'."
            raise samestep.InputError(text, key=self._key)
        sample = Sample(given if self._outputs is None else self._outputs.take(given))
        if isinstance(given, Mapping) and COUNTERS in given:
            sample[COUNTERS] = given[COUNTERS]
        sample.collate = getattr(self.dataset, "collate", None)
        return sample

    def _first_readable(self) -> Sample:
        problem = "the data set is empty."
        # What the data set draws here must not change the networks' first weights.
        with torch.random.fork_rng(devices=()):
            for index in range(0, len(self), -(-len(self) // _MOST_PROBES) or 1):
                try:
                    return self[index]
                except (samestep.SampleError, OSError, EOFError) as error:
                    problem = f"none of the samples that were tried can be read. The last: {error}"
        raise samestep.InputError(problem, key=self._key)


def collate(samples: Sequence[Sample], *, trim: bool) -> dict[str, Any]:
    counters = {COUNTERS: [sample.get(COUNTERS) or {} for sample in samples]} if COUNTERS in samples[0] else {}
    plain = [{name: value for name, value in sample.items() if name != COUNTERS} for sample in samples]
    if (own := getattr(samples[0], "collate", None)) is not None:
        batch = dict(own(plain))
    else:
        names = [name for name in plain[0] if all(name in sample for sample in plain)]
        batch = {name: _stack(name, [sample[name] for sample in plain], f"{name}_lengths" in names) for name in names}
    for name, value in batch.items() if trim else ():
        if isinstance(lengths := batch.get(f"{name}_lengths"), Tensor) and isinstance(value, Tensor):
            batch[name] = value[..., : int(lengths.max())].contiguous()
    return batch | host_copies(batch) | counters


def _stack(name: str, values: list[Any], pad: bool) -> Any:
    if not all(isinstance(value, Tensor | np.ndarray | np.number | np.bool_ | int | float) for value in values):
        return values
    if isinstance(values[0], Tensor | np.ndarray):
        values = [torch.as_tensor(value) for value in values]
        if pad and values[0].dim():
            longest = max(value.shape[-1] for value in values)
            values = [torch.nn.functional.pad(value, (0, longest - value.shape[-1])) for value in values]
        if len(shapes := sorted({tuple(value.shape) for value in values})) > 1:
            raise samestep.InputError(
                f"The samples of a batch cannot be stacked: '{name}' has the shapes {shapes[0]} and {shapes[1]}. "
                f"Give them one size, or a number '{name}_lengths' to pad by. For validation, set eval.batch_size=1."
            )
    return torch.utils.data.default_collate(values)
