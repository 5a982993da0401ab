"""A run that began in format 1 read fewer kinds of file and had other presets, and goes on with those."""

from samestep.engine.run import RunSpec
from samestep.engine.stored import Stored
from samestep.parallel.world import World


def first_format(stored: Stored) -> int | None:
    return stored.state.get("decisions", {"first_format": 1}).get("first_format") if stored.state else None


def as_begun(spec: RunSpec, stored: Stored | None, world: World) -> RunSpec:
    """A collective. A job is built before its run is opened, so it may have to be built again."""
    if (first_format(stored) if stored else spec.first_format) == 1:
        with world.together(), world.watchdog.excusing("building the job"):
            if spec.as_format_1 is not None:
                spec = spec.as_format_1(spec)
    return spec
