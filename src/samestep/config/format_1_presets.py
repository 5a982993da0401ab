"""Presets whose settings have changed since format 1. The same command still goes on with a run that began then."""

import copy
import functools
from typing import Any

from samestep.config.draft import Draft

# By preset and key, the value that it had. None stands for a key that it did not have.
_EARLIER: dict[str, dict[str, Any]] = {
    "audio-quantizer/small": {"steps": 2000, "optimizer.lr": 2e-3, "optimizer.betas": None},
    "byol/small": {
        "steps": 1000,
        "optimizer.lr": 3e-3,
        "eval.every": [{"every": 1}, {"every": 250, "after": 2}],
        "options.pictures_every": 500,
        "options.vars.eval_size": 40,
    },
    "climate/small": {"optimizer.lr": 0.02, "optimizer.betas": [0.9, 0.999], "schedule.period": "150 steps"},
    "forecasting/small": {
        "steps": 4000,
        "optimizer.weight_decay": 0.05,
        "optimizer.betas": [0.9, 0.98],
        "options.reverse": 0.5,
        "options.shift": 7,
    },
    "segmentation/small": {
        "steps": 4000,
        "optimizer.lr": 6e-3,
        "eval.every": "2000 steps",
        "options.eval_scales": [0.5, 0.7],
        "options.loss_stride": None,
        "options.rare_crops": None,
    },
}


def as_in_format_1(draft: Draft) -> Draft | None:
    """With the same overrides. None if nothing would differ."""
    earlier = copy.deepcopy(draft)
    for key, value in _EARLIER.get(draft.preset or "", {}).items():
        *parents, name = path = tuple(key.split("."))
        if earlier.is_overridden(path):
            continue
        section = functools.reduce(dict.__getitem__, parents, earlier.values)
        if value is None:
            section.pop(name, None)
        elif name in section:  # an override may have displaced it, as `epochs` does `steps`
            section[name] = value
    return None if earlier.values == draft.values else earlier
