"""Whether a stored run is still the one that is asked for."""

import json
import logging
from typing import Any

from samestep.config.changes import Change, compare_settings, differences
from samestep.config.schema import Config
from samestep.data.assignment import DataAssignment
from samestep.engine.run import RunSpec
from samestep.errors import InputError
from samestep.job import Job, validation_sets
from samestep.optim.schedules import follows_run_length
from samestep.units import RunSize

logger = logging.getLogger(__name__)


def describe_run(job: Job, config: Config, size: RunSize, assignment: DataAssignment) -> dict[str, Any]:
    """What must be the same on every process, and what a resume is compared with. A checkpoint holds it."""
    val_samples = {name: assignment.val_length(name) for name in validation_sets(job)}
    return {
        "config": config.plain(),
        "total_steps": size.total_steps,
        "data": {
            "training samples": assignment.train_length,
            "validation samples": val_samples.get("") if list(val_samples) == [""] else json.dumps(val_samples),
            **assignment.contents,
            "metadata": json.loads(json.dumps(dict(job.metadata))),
        },
    }


def _with_new_defaults(stored: dict[str, Any], spec: RunSpec, now: dict[str, Any]) -> dict[str, Any]:
    """A setting that did not exist when the run was stored has its default."""
    earlier = Config.model_validate(stored).plain()
    for name in spec.defaulted_options - earlier.get("options", {}).keys():
        earlier.get("options", {})[name] = now["options"][name]
    return earlier


def is_same_run(spec: RunSpec, stored: dict[str, Any]) -> bool:
    """By a folder's config alone, which does not say in which format the run began."""
    now = spec.config.resolved(stored).plain()
    changes = compare_settings(_with_new_defaults(stored, spec, now), now, spec.job.harmless_options)
    if not any(change.alters_steps or change.key in ("epochs", "steps") for change in changes):
        return True
    return spec.as_format_1 is not None and is_same_run(spec.as_format_1(spec), stored)


def check_changes(spec: RunSpec, config: Config, now: dict[str, Any], stored: dict[str, Any]) -> list[Change]:
    """What differs between two descriptions. Changes that alter the steps are refused, unless they are accepted."""
    step = stored["progress"]["step"]
    earlier = _with_new_defaults(stored["config"], spec, now["config"])
    changes = compare_settings(earlier, now["config"], spec.job.harmless_options)
    if (kind := earlier["checkpoint"]["weights"]) != config.checkpoint.weights:
        raise InputError(
            f"this run began with '{kind}', and that cannot change. Remove the key, or choose another --out.",
            key="checkpoint.weights",
        )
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
    if serious and not spec.accept_changes:
        raise InputError(
            f"This run was saved at step {step} with other settings or data, and going on would change its result:"
            + "".join(f"\n  {change}" for change in serious)
            + "\nUndo the changes, choose another --out, or go on with them by adding --accept-changes."
        )
    if changes:
        logger.info("Changed since the checkpoint:%s", "".join(f"\n  {change}" for change in changes))
    if new_total > old_total:
        _explain_extension(spec.job, config, old_total, new_total)
    return changes


def _explain_extension(job: Job, config: Config, old_total: int, new_total: int) -> None:
    start = f"The run is extended from {old_total} to {new_total} steps."
    if job.schedule or any(getattr(phase, "schedule", None) for phase in job.task.phases()):
        logger.warning("%s Its schedule function gets the new length. If it uses that, the rate jumps.", start)
    elif any(map(follows_run_length, config.schedules)):
        logger.warning(
            "%s Its schedule is stretched to the new length, so the rate jumps to the new curve, "
            "and the result is not that of a run that was this long from the start.",
            start,
        )
    else:
        logger.info("%s Its schedule does not depend on the length, and simply goes on.", start)
