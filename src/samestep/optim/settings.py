"""Settings of optimisers, schedules and the weight average."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from samestep.settings import (
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    SettingError,
    Settings,
    Share,
    as_list,
    switched,
    written,
)
from samestep.units import Interval, Length

Beta = Annotated[Share, Field(lt=1)]

# The keys that each takes, with their defaults. The optimisers from timm are checked against their signatures.
BUILT_IN_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "sgd": {"weight_decay": 0.0, "momentum": 0.0, "nesterov": False},
    "adam": {"weight_decay": 0.0, "betas": (0.9, 0.999), "eps": 1e-8},
    "adamw": {"weight_decay": 0.01, "betas": (0.9, 0.999), "eps": 1e-8},
    "lamb": {"weight_decay": 0.01, "betas": (0.9, 0.999), "eps": 1e-6},
    "lars": {"weight_decay": 1e-6, "momentum": 0.9, "eps": 1e-8},
}
OPTIMIZER_KEYS = ("weight_decay", "momentum", "nesterov", "betas", "eps")

SCHEDULES: dict[str, dict[str, Any]] = {
    "constant": {},
    "cosine": {"min_lr": 0.0, "period": None, "restart_weights": None, "convention": None},
    "multistep": {"milestones": None, "gamma": 0.1, "convention": None},
    "polynomial": {"min_lr": 0.0, "power": 0.9},
    "piecewise": {"points": None},
    "inverse_sqrt": {"timescale": None},
    "one_cycle": {"peak_at": "30%", "div_factor": 25.0, "final_div_factor": 1e4},
    "plateau": {"min_lr": 0.0, "gamma": 0.1, "patience": 10, "threshold": 1e-4, "cooldown": 0},
}
SCHEDULE_KEYS = tuple(dict.fromkeys(key for keys in SCHEDULES.values() for key in keys))


def is_import_path(name: str) -> bool:
    return ":" in name


def _normal_name(name: Any) -> Any:
    return name.lower() if isinstance(name, str) and not is_import_path(name) else name


def _refuse_doubled(args: dict[str, Any], keys: tuple[str, ...]) -> None:
    if doubled := set(keys).intersection(args):
        raise SettingError("args", f"'{min(doubled)}' has a key of its own, beside 'args'")


def _with_defaults(given: Any, default_name: str, kinds: dict[str, dict[str, Any]]) -> Any:
    """Accept a bare name, and fill in the defaults of that kind so that the saved config states them."""
    given = {"name": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or not isinstance(name := given.get("name", default_name), str):
        return given
    stated = {key: value for key, value in given.items() if value is not None}
    return {**kinds.get(name.lower(), {}), **stated, "name": _normal_name(name)}


def _refuse_foreign_keys(settings: Any, all_keys: tuple[str, ...], own_keys: dict[str, Any]) -> None:
    for key in all_keys:
        if key not in own_keys and getattr(settings, key) is not None:
            takes = f" Its own keys are {', '.join(own_keys)}." if own_keys else ""
            raise SettingError(key, f"'{settings.name}' does not use this key. Remove it, or change the name.{takes}")


class GroupSettings(Settings):
    match: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    """Patterns for parameter names, such as `net.fc.*`. A parameter belongs to the first group that matches."""
    lr_scale: NonNegative = 1.0
    """A factor on the rate."""
    weight_decay: NonNegative | None = None
    """In place of the optimiser's."""
    frozen: bool = False
    """Not trained at all."""
    name: Annotated[str | None, BeforeValidator(_normal_name)] = None
    """Another optimiser for this group, named as `optimizer.name` is. It inherits only `lr` and `weight_decay`."""
    args: dict[str, Any] = {}
    """That optimiser's arguments; without a `name`, options for this group, such as `{betas: [0.9, 0.95]}`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _refuse_doubled(self.args, ("lr", "weight_decay"))
        if self.frozen and (self.name or self.args):
            raise SettingError("frozen", "a frozen group has no optimiser. Remove its 'name' and 'args'")
        return self


class AccumulationSettings(Settings):
    tensors: PositiveCount = 8
    """How many weight tensors are watched."""
    max_batches: PositiveCount = 10
    """The most steps for one update."""


class OptimizerSettings(Settings):
    name: str = "adamw"
    """`sgd`, `adam`, `adamw`, `lamb`, `lars`, any other first-order one in `timm.optim.list_optimizers()`,
    `package.module:Class` or `file.py:Class`."""
    lr: NonNegative = 1e-3
    """The peak rate. It is never scaled by the number of processes."""
    weight_decay: NonNegative | None = None
    """This and the next four have the optimiser's defaults. One that it does not take is an error."""
    momentum: NonNegative | None = None
    """For `sgd` and `lars`."""
    nesterov: bool | None = None
    """For `sgd`."""
    betas: tuple[Beta, ...] | None = None
    """For `adam`, `adamw` and `lamb`."""
    eps: Positive | None = None
    """For those, and `lars`."""
    args: dict[str, Any] = {}
    """Further arguments for the optimiser's constructor, such as `{amsgrad: true}`."""
    decay_norms_and_biases: bool = True
    """False spares biases and all parameters of fewer than two dimensions."""
    clip_norm: Positive | None = None
    """The limit on the norm of all the phase's gradients."""
    groups: list[GroupSettings] = []
    """A list of groups of parameters with settings of their own."""
    adaptive_accumulation: Annotated[AccumulationSettings | None, BeforeValidator(switched)] = None
    """`true` or these keys add up gradients over steps until their direction settles."""
    closure: bool = False
    """The optimiser may ask for the batch's loss and gradient again, as SAM and L-BFGS do."""

    @model_validator(mode="wrap")
    @classmethod
    def _fill(cls, given: Any, read: Callable[[Any], Self]) -> Self:
        settings = read(_with_defaults(given, "adamw", BUILT_IN_OPTIMIZERS))
        if isinstance(given, dict):  # the defaults were not given
            settings.model_fields_set.intersection_update(given)
        return settings

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name in BUILT_IN_OPTIMIZERS:
            _refuse_foreign_keys(self, OPTIMIZER_KEYS, BUILT_IN_OPTIMIZERS[self.name])
            if self.betas is not None and len(self.betas) != 2:
                raise SettingError("betas", "expected two numbers, such as [0.9, 0.999]")
        if self.nesterov and self.momentum == 0:
            raise SettingError("nesterov", "it needs a momentum above zero")
        _refuse_doubled(self.args, ("lr", *OPTIMIZER_KEYS))
        if self.closure and self.adaptive_accumulation:
            raise SettingError("closure", "it repeats one batch, so it cannot go with adaptive_accumulation")
        return self

    @property
    def is_built_in(self) -> bool:
        """Whether it is one optimiser that samestep knows, timm's included, and that is stepped the usual way."""
        return not (is_import_path(self.name) or self.closure or any(g.name or g.args for g in self.groups))


class ScheduleSettings(Settings):
    name: Literal[
        "constant", "cosine", "multistep", "polynomial", "piecewise", "inverse_sqrt", "one_cycle", "plateau"
    ] = "constant"
    """`constant`, `cosine`, `multistep`, `polynomial`, `piecewise`, `inverse_sqrt`, `one_cycle` or `plateau`."""
    warmup: Length = written(0)
    """A length."""
    warmup_shape: Literal["linear", "exponential"] = "linear"
    """`linear` reaches the full rate at its last step; `exponential` begins at `warmup_start_lr`."""
    warmup_start_lr: NonNegative = 0.0
    """The rate that the warm-up rises from."""
    min_lr: NonNegative | None = None
    """Where `cosine`, `polynomial` and `plateau` end; by default 0."""
    period: Annotated[list[Interval], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """The lengths of the cosine's cycles, of which the last repeats. Left out, one cycle spans the run."""
    restart_weights: Annotated[list[NonNegative], Field(min_length=1), BeforeValidator(as_list)] | None = None
    """The peak of each cycle after the first, as a share of `lr`; the last repeats."""
    milestones: Annotated[list[Length] | None, BeforeValidator(as_list)] = None
    """Where `multistep` lowers the rate, counted from the start of the run."""
    gamma: NonNegative | None = None
    """The factor at each milestone or plateau; by default 0.1."""
    power: Positive | None = None
    """For `polynomial`; by default 0.9."""
    points: Annotated[list[tuple[Length, NonNegative]], Field(min_length=1)] | None = None
    """For `piecewise`: pairs of a position and a share of `lr`, such as `[[0, 0.1], [10%, 1], [100%, 0]]`."""
    convention: Literal["mlperf"] | None = None
    """`mlperf` counts as its DeepCAM does: milestones from the warm-up's end, and a cosine that holds `min_lr`."""
    timescale: Interval | None = None
    """`inverse_sqrt` has halved the rate three of these after the warm-up. By default, the warm-up's length."""
    peak_at: Interval | None = None
    """Where `one_cycle` reaches `lr`; by default 30%. It is PyTorch's `OneCycleLR`, but leaves the momentum alone."""
    div_factor: Positive | None = None
    """`one_cycle` starts at `lr` over this; by default 25."""
    final_div_factor: Positive | None = None
    """It ends at its first rate over this; by default 10,000."""
    patience: Count | None = None
    """`plateau` lowers the rate after more evaluations in a row than this without a gain in `eval.monitor`;
    by default 10."""
    threshold: NonNegative | None = None
    """The share of the best value that a gain must exceed; by default 0.0001."""
    cooldown: Count | None = None
    """The evaluations after each fall that do not count."""

    @property
    def starts_after_warmup(self) -> bool:
        """Whether it is a second scheduler that takes over when the warm-up ends, as `convention` asks."""
        return self.convention is not None

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, given: Any) -> Any:
        return _with_defaults(given, "constant", SCHEDULES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        _refuse_foreign_keys(self, SCHEDULE_KEYS, SCHEDULES[self.name])
        if self.name == "multistep" and self.milestones is None:
            raise SettingError("name", "'multistep' needs milestones, such as [30 epochs, 60 epochs]")
        if self.name == "piecewise" and self.points is None:
            raise SettingError("name", "'piecewise' needs points, such as [[0, 0.1], [10%, 1], [100%, 0]]")
        if self.name == "inverse_sqrt" and self.timescale is None and not self.warmup.amount:
            raise SettingError("name", "'inverse_sqrt' needs a warmup or a timescale, such as 4000 steps")
        if self.name == "one_cycle" and self.warmup.amount:
            raise SettingError("warmup", "'one_cycle' rises by itself. Set 'peak_at' instead")
        if self.name == "plateau" and (self.gamma or 0) >= 1:
            raise SettingError("gamma", "'plateau' needs a factor below 1")
        if self.restart_weights is not None and self.period is None:
            raise SettingError("restart_weights", "there are no restarts without a 'period'")
        if self.convention and (len(self.period or ()) > 1 or self.restart_weights is not None):
            raise SettingError("convention", "its cosine never restarts. Give one 'period', and no 'restart_weights'")
        if self.warmup_shape == "exponential" and self.warmup_start_lr == 0:
            raise SettingError("warmup_shape", "an exponential warm-up needs a warmup_start_lr above zero")
        return self


class PhaseSettings(Settings):
    optimizer: OptimizerSettings | None = None
    """As `optimizer`."""
    schedule: ScheduleSettings | None = None
    """As `schedule`."""


class EmaSettings(Settings):
    decay: Share = 0.999
    """For one step."""
    every: PositiveCount = 1
    """Update at this many steps, with the decay raised to that power."""
    device: Literal["same", "cpu"] = "same"
    """`cpu` keeps the average out of a GPU's memory."""
