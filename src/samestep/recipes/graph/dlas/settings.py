"""The keys of `options.dlas`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from samestep.recipes.graph.entries import Entry

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerEntry(Entry):
    name: Literal["adamw", "adam", "mu_adamw", "sgd", "lars"]
    lr: NonNegativeFloat
    weight_decay: NonNegativeFloat = 0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    momentum: NonNegativeFloat = 0
    trust: PositiveFloat = 1e-3
    clip_norm: PositiveFloat | None = None
    groups: dict[str, NonNegativeFloat] = {}
    """The rate of the parameters whose `PARAM_GROUP` has this name."""


class ScheduleEntry(Entry):
    lr: NonNegativeFloat
    """The optimiser's, since the floor and the forced rate are no shares of it."""
    restarts: list[NonNegativeInt] = []
    restart_weights: list[NonNegativeFloat] = []
    warmup_iter: NonNegativeInt = 0
    milestones: list[NonNegativeInt] = []
    gamma: NonNegativeFloat = 0.1
    warmup_steps: NonNegativeInt = 0
    force_lr: NonNegativeFloat | None = None
    group_starts: list[NonNegativeInt] = []
    """Where each of the optimiser's groups begins to count its milestones."""
    periods: list[PositiveInt] = []
    """With these it is a cosine."""
    delay: NonNegativeInt = 0
    min_lr: NonNegativeFloat = 0


class StartEntry(Entry):
    state_file: Path | None = None
    models_dir: Path | None = None
    """Where to look for its weights, besides `models/` beside the state's folder."""
    optimizers: dict[str, str] = {}
    """The steps that have an optimiser in that file, each with its name."""
    reset_optimizers: bool = False
    step: NonNegativeInt = 0
    samples: NonNegativeInt | None = None
    forced_step: NonNegativeInt | None = None
    forced_samples: NonNegativeInt | None = None


class Script(Entry):
    optimizers: dict[str, OptimizerEntry] = {}
    schedules: dict[str, ScheduleEntry] = {}
    """By phase. Those that are left out follow the run's own settings."""
    state_on_cpu: bool = False
    start: StartEntry = StartEntry()
    hooks: list[str] = []
    """The networks whose hooks are called."""
    log_every: PositiveInt = 10
    run_folder: str = "."
