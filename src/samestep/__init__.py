"""Train PyTorch models on one process or many. The cluster never changes the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.checkpoint.weights import load_weights
    from samestep.data.cache import cached
    from samestep.data.current_step import current_step
    from samestep.data.mixture import Mixture
    from samestep.data.packed import Packed
    from samestep.data.shards.dataset import Shards
    from samestep.engine.trainer import Trainer
    from samestep.errors import InputError, RunError, SampleError, Stopped
    from samestep.job import Job
    from samestep.results import Collect, Mean, Sum
    from samestep.task import Phase, Task
    from samestep.version import __version__

__all__ = [
    "Collect",
    "InputError",
    "Job",
    "Mean",
    "Mixture",
    "Packed",
    "Phase",
    "RunError",
    "SampleError",
    "Shards",
    "Stopped",
    "Sum",
    "Task",
    "Trainer",
    "__version__",
    "cached",
    "current_step",
    "load_weights",
]

# Loaded on first use: the command line checks a config before it pays for importing PyTorch.
_HOMES = {
    "cached": "data.cache",
    "current_step": "data.current_step",
    "Job": "job",
    "Mixture": "data.mixture",
    "Packed": "data.packed",
    "Shards": "data.shards.dataset",
    "load_weights": "checkpoint.weights",
    "Trainer": "engine.trainer",
    "__version__": "version",
    **dict.fromkeys(("InputError", "RunError", "SampleError", "Stopped"), "errors"),
    **dict.fromkeys(("Collect", "Mean", "Sum"), "results"),
    **dict.fromkeys(("Phase", "Task"), "task"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"samestep.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
