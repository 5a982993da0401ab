"""Going on from another program's checkpoint. It happens once, at a run's first start."""

import logging
import math
from typing import Any

from torch import Tensor, nn

from samestep.checkpoint.weights import load_into
from samestep.engine.state import TrainState
from samestep.errors import InputError
from samestep.job import ImportedState, Job
from samestep.optim.optimizer import Optimizer
from samestep.parallel.parallelism import Parallelism
from samestep.units import RunSize

logger = logging.getLogger(__name__)


def read_imported(job: Job, size: RunSize) -> ImportedState | None:
    imported = job.import_state(size.steps_per_epoch) if job.import_state else None
    if imported is not None and imported.step > size.total_steps:
        raise InputError(
            f"The run is to go on from step {imported.step}, past its length of {size.total_steps} steps. "
            "Make it that long at least."
        )
    return imported


def load_imported_average(average: nn.Module | None, imported: ImportedState | None) -> None:
    if average is not None and imported is not None and imported.average:
        load_into(average, {**average.state_dict(keep_vars=True), **imported.average})


def load_imported(state: TrainState, imported: ImportedState, batch_size: int, parallelism: Parallelism) -> None:
    progress = state.progress
    progress.step = progress.logged_step = imported.step
    state.decisions["first_step"] = imported.step
    progress.has_updated = imported.step > 0
    progress.samples_seen = imported.step * batch_size if imported.samples_seen is None else imported.samples_seen
    for phase, optimizer in state.optimizers.items():
        if entries := imported.optimizers.get(phase):
            _load_optimizer(optimizer, entries, parallelism)
    logger.info("Going on from step %d.", imported.step)
    for trained in (phase for phase in state.phases if phase.name in imported.rates):
        # Some programs save the rate of the last step, and some that of the next.
        theirs, ours = imported.rates[trained.name], [trained.schedule(max(imported.step - n, 0))[0] for n in (0, 1)]
        if not any(math.isclose(theirs, rate, rel_tol=0.02) for rate in ours):
            logger.warning(
                "The checkpoint's rate for '%s' was %.4g, and this run's schedule goes on at %.4g. If that is not "
                "meant, give the rate, the schedule and the batch size that it was trained with.",
                *(trained.name, theirs, ours[0]),
            )


def _load_optimizer(optimizer: Optimizer, entries: dict[str, dict[str, Any]], parallelism: Parallelism) -> None:
    kind, stored = optimizer.name.lower(), optimizer.state_dict()
    has_moments = any("exp_avg_sq" in entry for entry in entries.values())
    if not any(word in kind for word in (("adam", "lamb") if has_moments else ("sgd", "lar"))):
        raise InputError(
            f"The checkpoint holds the state of {'Adam or LAMB' if has_moments else 'SGD'}, and this run's optimiser "
            f"is {optimizer.name}. Choose the one that it was trained with, or take only its weights with init_from."
        )
    stored["parameters"] = {
        name: {
            key: parallelism.own_part(optimizer, name, value) if isinstance(value, Tensor) else value
            for key, value in entry.items()
        }
        for name, entry in entries.items()
    }
    if kind == "lamb":  # it counts its steps by group
        count = max(int(entry.pop("step")) for entry in stored["parameters"].values())
        stored["groups"] = [group | {"step": count} for group in stored["groups"]]
    optimizer.load_state_dict(stored)
