"""Finding the checkpoint to go on from, and judging whether the run that it belongs to is still the same."""

import json
import logging
from typing import Any

from samestep.config.changes import Change, compare_settings, differences
from samestep.config.schema import Config
from samestep.engine.setup import Setup
from samestep.errors import InputError
from samestep.optim.schedules import follows_run_length

logger = logging.getLogger(__name__)


def describe_run(setup: Setup) -> dict[str, Any]:
    """What must be the same on every process, and what a resume is compared with."""
    job = setup.job
    val_samples = {name: setup.layout.val_length(name) for name in job._val_sets}
    return {
        "config": setup.config.plain(),
        "total_steps": setup.size.total_steps,
        "data": {
            "training samples": setup.layout.train_length,
            "validation samples": val_samples.get("") if list(val_samples) == [""] else json.dumps(val_samples),
            "metadata": json.loads(json.dumps(dict(job.metadata))),
        },
    }


def judge_changes(
    setup: Setup, stored: dict[str, Any], defaulted_options: frozenset[str], accept: bool
) -> list[Change]:
    now, step = describe_run(setup), stored["progress"]["step"]
    # Read again, so that a setting which did not exist when the run was stored has its default.
    earlier = Config.model_validate(stored["config"]).plain()
    for name in defaulted_options - earlier.get("options", {}).keys():
        earlier.get("options", {})[name] = now["config"]["options"][name]
    changes = compare_settings(earlier, now["config"], setup.job.harmless_options)
    changes += [Change(*difference) for difference in differences(stored["data"], now["data"])]
    if step == 0 and any(change.key.startswith("init_from") for change in changes):
        raise InputError("This folder holds a run that began from other weights than init_from. Choose another --out.")
    old_total, new_total = stored["total_steps"], now["total_steps"]
    if new_total < step:
        raise InputError(
            f"The run is at step {step}, past its new length of {new_total} steps. Make it that long at least."
        )
    if new_total != old_total:
        changes.append(Change("length in steps", old_total, new_total, alters_steps=new_total < old_total))
    serious = [change for change in changes if change.alters_steps]
    if serious and not accept:
        raise InputError(
            f"This run was saved at step {step} with other settings or data, and going on would change its result:"
            + "".join(f"\n  {change}" for change in serious)
            + "\nUndo the changes, choose another --out, or go on with them by adding --accept-changes."
        )
    if changes:
        logger.info("Changed since the checkpoint:%s", "".join(f"\n  {change}" for change in changes))
    if new_total > old_total:
        _explain_extension(setup.config, old_total, new_total)
    return changes


def _explain_extension(config: Config, old_total: int, new_total: int) -> None:
    schedules = [config.schedule, *(phase.schedule for phase in config.phases.values() if phase.schedule)]
    start = f"The run is extended from {old_total} to {new_total} steps."
    if any(map(follows_run_length, schedules)):
        logger.warning(
            "%s Its schedule is stretched to the new length, so the rate jumps to the new curve, "
            "and the result is not that of a run that was this long from the start.",
            start,
        )
    else:
        logger.info("%s Its schedule does not depend on the length, and simply goes on.", start)
