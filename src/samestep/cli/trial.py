"""A config made fit for a short run that is thrown away."""

from typing import Any

from samestep.config.draft import Draft


def as_trial(draft: Draft, settings: dict[str, Any]) -> None:
    """It logs every step, and reaches no tracker and no mirror."""
    for key, value in {"log": {"every": 1}, "checkpoint": {}, "time_limit": None, "profile": None, **settings}.items():
        draft.set(key, value, str(value))
