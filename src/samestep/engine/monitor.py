"""The value that chooses the best weights: whether the evaluation gives it, and which way is better."""

import logging
from typing import Any

from samestep.config.direction import usual_mode
from samestep.config.schema import Config, EvalSettings
from samestep.engine.evaluation.evaluator import Evaluation, Evaluator
from samestep.errors import InputError, suggest
from samestep.parallel.world import World

logger = logging.getLogger(__name__)


def check_monitor(settings: EvalSettings, evaluation: Evaluation) -> None:
    if settings.needs_monitor and evaluation.is_summarized and settings.monitored not in evaluation.values:
        hint = suggest(settings.monitored, [name for name in evaluation.values if not name.endswith("samples")])
        raise InputError(f"eval.monitor: the evaluation gives no '{settings.monitored}'. {hint}")


def check_monitor_and_direction(
    config: Config, given_mode: str | None, stored: dict[str, Any] | None, evaluator: Evaluator, world: World
) -> Config:
    """A collective. A misspelt monitor must not wait an epoch to be found. `stored` has a resumed run's settings."""
    settings = config.eval
    if not settings.needs_monitor:
        return config
    trial = evaluator.run(trial=True) if evaluator.source.datasets else None
    with world.together():
        if trial is None:
            raise InputError(
                "eval.monitor, patience and target need a validation set, and the job has none. "
                "Give it one, or remove them (eval.monitor=null)."
            )
        check_monitor(settings, trial)
    assert trial is not None
    declared = world.broadcast(trial.higher_is_better.get(settings.monitored))
    right = usual_mode(settings.monitored) if declared is None else "max" if declared else "min"
    if given_mode is not None or right in (None, settings.mode):
        return config
    if stored is not None and stored.get("monitor") == settings.monitor:
        logger.warning(
            "This run has taken the %s %s for the best, and keeps to that, but %s is better. To change it, resume "
            "with eval.mode=%s --accept-changes.",
            *("lowest" if settings.lower_is_better else "highest", settings.monitored),
            *("lower" if right == "min" else "higher", right),
        )
        return config
    return config.model_copy(update={"eval": settings.model_copy(update={"mode": right})})
