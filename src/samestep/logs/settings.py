"""Settings of the log."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from samestep.settings import AbsolutePath, Count, Patterns, PositiveCount, Settings, switched, written
from samestep.units import IntervalOrTime


class TensorBoardSettings(Settings):
    dir: AbsolutePath | None = None
    """By default, `tensorboard` in the run folder."""


class WandbSettings(Settings):
    project: str | None = None
    """By default `WANDB_PROJECT`, or `samestep`."""
    entity: str | None = None
    """The user or team."""
    name: str | None = None
    """By default, the run folder's."""


class MlflowSettings(Settings):
    uri: str | None = None
    """By default `MLFLOW_TRACKING_URI`, or an SQLite file in the run folder."""
    experiment: str | None = None
    """By default `MLFLOW_EXPERIMENT_NAME`, or `samestep`."""
    name: str | None = None
    """By default, the run folder's."""


class LogSettings(Settings):
    every: IntervalOrTime = written("10 steps")
    """A train line holds the weighted means since the one before."""
    axis: Literal["steps", "samples"] = "steps"
    """With `samples`, progress is shown in samples and each line has `samples_seen`."""
    grad_norms: dict[str, Patterns] | Literal["auto"] = {}
    """Names, each with patterns for parameters whose gradient norm is logged as `grad_norm/NAME`. `auto` takes the
    task's modules, as far down as gives at most 32."""
    tensorboard: Annotated[TensorBoardSettings | None, BeforeValidator(switched)] = None
    """`true` or these keys also log to TensorBoard."""
    wandb: Annotated[WandbSettings | None, BeforeValidator(switched)] = None
    """`true` or these keys also log to Weights & Biases."""
    mlflow: Annotated[MlflowSettings | None, BeforeValidator(switched)] = None
    """`true` or these keys also log to MLflow."""


class ProfileSettings(Settings):
    after: Count = 5
    """Steps done before the trace begins."""
    steps: PositiveCount = 3
    """How many steps it covers."""
