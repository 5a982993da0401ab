"""Going on from the checkpoints of the scripts that the recipes replace."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.kit import ImportedState, abridge, load_into, match_weights, read_torch_file

logger = logging.getLogger(__name__)

Convert = Callable[[dict[str, Any]], Mapping[str, Any]]
"""From tensors under the script's names to the same under ours."""
ConvertMoments = Callable[[str, dict[str, Any]], Mapping[str, Any]]
"""The same, told the key of the optimiser's entry that they are."""

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")
_MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq")


def load_exactly(module: nn.Module, weights: Mapping[str, Any], file: Path) -> None:
    if not (match := match_weights(module, weights)).is_exact:
        raise samestep.InputError(
            f"{file} does not fit the network.{match.leftovers()}\nGive the sizes that it was trained with."
        )
    load_into(module, {**module.state_dict(keep_vars=True), **match.loaded})


def parameter_names(weights: Mapping[str, Any]) -> list[str]:
    return [name for name in weights if not name.endswith(_BUFFERS)]


def optimizer_entries(
    stored: Any, groups: Sequence[Sequence[str]], convert: ConvertMoments, module: nn.Module, file: Path
) -> dict[str, dict[str, Any]]:
    """A PyTorch optimiser's state by our names. `groups` has the script's names, in the order of its numbers."""
    theirs: dict[str, dict[str, Any]] = {}
    try:
        # DL-Art-School lists some parameters several times.
        numbers = [list(dict.fromkeys(group["params"])) for group in stored["param_groups"]]
        if (counts := list(map(len, numbers))) != (wanted := list(map(len, groups))):
            raise samestep.InputError(
                f"The optimiser in {file} has groups of {counts} parameters, and this one has {wanted}. "
                "Give the optimiser and the network that it was trained with."
            )
        for group, own_numbers, names in zip(stored["param_groups"], numbers, groups, strict=True):
            for number, name in zip(own_numbers, names, strict=True):
                if number in stored["state"]:  # Apex's LAMB counts steps by group
                    theirs[name] = {"step": group.get("step"), **stored["state"][number]}
    except (KeyError, TypeError):
        raise samestep.InputError(f"{file} does not hold the state of a PyTorch optimiser.") from None
    entries: dict[str, dict[str, Any]] = {}
    parameters, odd = dict(module.named_parameters()), []
    for key in _MOMENTS:
        moments = {name: entry[key] for name, entry in theirs.items() if isinstance(entry.get(key), Tensor)}
        for name, moment in convert(key, moments).items():
            if name in parameters and moment.shape == parameters[name].shape:
                entries.setdefault(name, {})[key] = moment
            else:
                odd.append(name)
    if odd:
        raise samestep.InputError(f"The optimiser in {file} does not fit these parameters: {abridge(odd)}.")
    # The counts take the moments' way, since converting may join tensors. Expanding costs no memory.
    counted = {name: entry for name, entry in theirs.items() if "exp_avg" in entry}
    steps = {name: torch.tensor(float(e["step"] or 0)).expand(e["exp_avg"].shape) for name, e in counted.items()}
    for name, count in convert("step", steps).items():
        entries[name]["step"] = count[(0,) * count.dim()].clone()
    return entries


def last_rate(phase: str, stored: Mapping[str, Any]) -> dict[str, float]:
    rate = stored["param_groups"][0].get("lr")
    return {} if rate is None else {phase: float(rate)}


class Checkpoint:
    """A dict with the weights and one optimiser, whose single group has the parameters in the weights' order."""

    weights_key = "state_dict"
    optimizer_key = "optimizer"
    position_key = "epoch"

    def __init__(self, file: Path, task: nn.Module, convert: Convert) -> None:
        self._file, self._task, self._convert = file, task, convert

    def hooks(self) -> dict[str, Any]:
        """For the job. Neither is called when a run is resumed, so the file may be gone by then."""
        return {"initialize": self._load_weights, "import_state": self._state}

    def steps_done(self, steps_per_epoch: int) -> int:
        raise NotImplementedError

    def convert_moments(self, key: str, moments: dict[str, Any]) -> Mapping[str, Any]:
        return self._convert(moments)

    @functools.cached_property
    def content(self) -> dict[str, Any]:
        content = read_torch_file(self._file)
        kinds = {self.weights_key: Mapping, self.optimizer_key: Mapping, self.position_key: int}
        if lacking := [key for key, kind in kinds.items() if not isinstance(content.get(key), kind)]:
            raise samestep.InputError(
                f"{self._file} has no '{lacking[0]}', so no run can go on from it. init_from takes weights alone."
            )
        return content

    @property
    def weights(self) -> dict[str, Any]:
        return {name.removeprefix("module."): value for name, value in self.content[self.weights_key].items()}

    def _load_weights(self) -> None:
        load_exactly(self._task, self._convert(self.weights), self._file)

    def _state(self, steps_per_epoch: int) -> ImportedState:
        stored, names = self.content[self.optimizer_key], [parameter_names(self.weights)]
        entries = optimizer_entries(stored, names, self.convert_moments, self._task, self._file)
        step = self.steps_done(steps_per_epoch)
        logger.info("Took the weights and the optimiser's state from %s.", self._file)
        del self.content
        return ImportedState(step, optimizers={"main": entries}, rates=last_rate("main", stored))


def fresh_optimizer(num_parameters: int) -> dict[str, Any]:
    """A state dict with nothing learnt, which PyTorch's SGD, Adam and AdamW all accept."""
    group = {"lr": 0.0, "initial_lr": 0.0, "weight_decay": 0.0, "params": list(range(num_parameters))}
    of_sgd = {"momentum": 0.0, "dampening": 0, "nesterov": False}
    of_adam = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
    return {"state": {}, "param_groups": [group | of_sgd | of_adam]}
