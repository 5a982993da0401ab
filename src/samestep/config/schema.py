"""Every setting of a run, with its type and default."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_jsonable_python

from samestep.checkpoint.settings import CheckpointSettings, InitSettings
from samestep.config.direction import usual_mode
from samestep.config.limits import check_limits
from samestep.data.settings import BatchWarmupSettings, ShuffleSettings
from samestep.logs.settings import LogSettings, ProfileSettings
from samestep.optim.settings import EmaSettings, OptimizerSettings, PhaseSettings, ScheduleSettings
from samestep.parallel.settings import SharedBatchNormSettings
from samestep.settings import (
    Count,
    NonNegative,
    Number,
    Patterns,
    PositiveCount,
    SettingError,
    Settings,
    Share,
    switched,
    written,
)
from samestep.units import Bytes, Interval, Length, Time

LARGEST_DEFAULT_MICRO_BATCH = 32


def default_micro_batch_size(batch_size: int) -> int:
    return math.ceil(batch_size / math.ceil(batch_size / LARGEST_DEFAULT_MICRO_BATCH))


class EvalRule(Settings):
    every: Interval
    """An interval."""
    after: Length = written(0)
    """Where in the run this rule begins."""


def _as_rules(given: Any) -> Any:
    if given is None:
        return []
    return given if isinstance(given, list | tuple) else [given if isinstance(given, dict) else {"every": given}]


class EvalSettings(Settings):
    every: Annotated[list[EvalRule], BeforeValidator(_as_rules)] = written("1 epoch")
    """An interval, `null`, or a list of rules of which the latest begun applies. There is always one at the end."""
    monitor: str | None = None
    """The value that chooses `best.safetensors`; by default `loss`, if there is one. NaN is never best."""
    mode: Literal["min", "max"] | None = None
    """`min` or `max`. By default as a torchmetrics metric declares it, or as its name suggests, or else `max`."""
    batch_size: PositiveCount | None = None
    """By default, `micro_batch_size`."""
    max_batches: PositiveCount | None = None
    """Take only so many, spread evenly over each validation set, or a stream's first. The line then has `partial`."""
    at_start: bool = False
    """Also before the first step. That one is only logged: it is never the best, and does not count for `patience`."""
    weights: Literal["live", "ema"] = "live"
    """`ema` evaluates the average."""
    patience: PositiveCount | None = None
    """Finish after this many evaluations in a row without a gain."""
    min_delta: NonNegative = 0.0
    """What `patience` takes for no gain."""
    target: Number | None = None
    """Finish when the monitored value reaches this."""

    @property
    def monitored(self) -> str:
        return self.monitor or "loss"

    @property
    def lower_is_better(self) -> bool:
        return (self.mode or usual_mode(self.monitored)) == "min"

    @property
    def needs_monitor(self) -> bool:
        return any(value is not None for value in (self.monitor, self.patience, self.target))


class Config(Settings):
    recipe: str | None = None
    """A built-in name, `my_task.py:build` (relative to the config) or `package.module:function`."""
    options: dict[str, Any] = {}
    """The recipe's arguments."""
    serving: str | None = None
    """A `file.py` or a module with your own `predictor` or `exports`, for `samestep predict` and `export`."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """Of the first weights, the data order and every random draw."""
    epochs: PositiveCount | None = None
    """The run's length; 1 if `steps` is not given either. An epoch drops its remainder."""
    steps: PositiveCount | None = None
    """The run's length. An override of this or `epochs` replaces the other."""
    batch_size: PositiveCount = 32
    """Samples in a step, over all processes."""
    micro_batch_size: PositiveCount | Literal["auto"] | None = None
    """Samples in one forward pass. By default the batch is cut as evenly as it goes into parts of at most 32.
    With any other size, the last part is the short one. `auto` takes what suits the first start's machine."""
    batch_warmup: BatchWarmupSettings | None = None
    """The batch grows evenly to `batch_size`. Its micro-batches are smaller meanwhile."""
    shuffle: ShuffleSettings | None = None
    """`false` takes the samples in order; these keys shuffle them by blocks."""
    sort_window: Interval | None = None
    """The job's `sort_key` orders this many batches together, such as `50 steps`. By default, each by itself."""
    lanes: PositiveCount | None = None
    """Into how many parts a stream that can split itself is split. By default one for each micro-batch, up to 64."""
    overfit: PositiveCount | None = None
    """Train on the run's first so many samples, over and over. Its length and its intervals stay as they are."""
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """`bf16` and `fp16` use autocast; `fp16` also scales the loss. `auto` suits the first start's machine."""
    bitwise: bool = False
    """The same bits on any number of processes."""
    optimizer: OptimizerSettings = written({})
    """A name, or these keys."""
    schedule: ScheduleSettings = written({})
    """A name, or these keys. Only `plateau` depends on more than the step."""
    phases: dict[str, PhaseSettings] = {}
    """Settings for single phases. They inherit the keys that they leave out, unless they name another kind."""
    ema: EmaSettings | None = None
    """`true` or these keys keep an average of floating-point weights and buffers. Others are copied."""
    init_from: InitSettings | None = None
    """Other weights to start from: a path, or these keys."""
    eval: EvalSettings = written({})
    """When and how to validate."""
    checkpoint: CheckpointSettings = written({})
    """When to save, and what to keep."""
    log: LogSettings = written({})
    """What is logged, and where."""
    sharding: Literal["none", "optimizer", "full"] = "none"
    """`optimizer` shares out the optimiser's state among the processes, and `full` the parameters too."""
    sharding_units: Patterns = []
    """Patterns for the modules that `sharding: full` gathers one at a time."""
    sharding_group: PositiveCount | None = None
    """Shard among this many neighbouring ranks, such as a host's. Each other such group holds a replica."""
    activation_checkpointing: Patterns = []
    """Patterns for the modules whose activations are computed again in the backward pass."""
    compile: bool | Patterns = False
    """`true`, or patterns for the modules to give to `torch.compile`."""
    shared_batch_norm: SharedBatchNormSettings | None = None
    """Batch norm over several processes, which makes the result depend on them: `all`, a size, or these keys."""
    tf32: bool | None = None
    """Whether a GPU's float32 products may use TF32. By default, as PyTorch has it."""
    cudnn_benchmark: bool | None = None
    """Whether cuDNN times its algorithms for each shape, which pays where shapes are few. `bitwise` turns it off."""
    memory_format: Literal["auto", "channels_last", "as_built"] = "auto"
    """`auto` makes convolutional networks channels-last if their code allows it; `channels_last` or `as_built`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` or `cuda`."""
    workers: Count | None = None
    """Loader processes for each rank. By default, chosen from the cores."""
    threads: PositiveCount | None = None
    """Compute threads for each rank. By default `OMP_NUM_THREADS` or from the cores, and 1 under `bitwise`."""
    cache: Bytes | None = None
    """Memory on each host for decoded samples, such as `2 GB`, or 0. By default, up to a quarter of all."""
    profile: ProfileSettings | None = None
    """`true` or these keys write a PyTorch profiler trace of rank 0 to `profile/`."""
    detect_anomaly: bool = False
    """Autograd's slow anomaly mode: a NaN in a backward pass ends the run, and names its forward line. Not in `fp16`,
    where only other errors are traced."""
    bad_samples: Literal["stop", "skip"] = "stop"
    """`skip` goes on without a sample that cannot be read."""
    max_bad_share: Share = 0.01
    """The share of a data set that may be skipped."""
    time_limit: Time | None = None
    """Save and stop after this long, such as `4 hours` or `90m`. A bare number is seconds."""
    timeout: Time = written("30 minutes")
    """How long a rank may make no progress."""

    @model_validator(mode="before")
    @classmethod
    def _read_as_meant(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # A key with nothing after it means the default.
        given = {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}
        for key in ("ema", "profile"):
            given |= {key: switched(given[key])} if key in given else {}
        if isinstance(given.get("shuffle"), bool):
            given["shuffle"] = None if given["shuffle"] else {"enabled": False}
        if given.get("shared_batch_norm") is False:
            del given["shared_batch_norm"]
        if isinstance(given.get("phases"), dict):
            given["phases"] = {name: _inherit(own, given) for name, own in given["phases"].items()}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_limits(
            self.batch_size, self._given_micro_batch_size or LARGEST_DEFAULT_MICRO_BATCH, self.workers, self.threads
        )
        if self.epochs is not None and self.steps is not None:
            raise SettingError("steps", "the run's length is given twice. Keep either 'epochs' or 'steps'")
        if self.batch_warmup is not None and self.batch_warmup.start > self.batch_size:
            raise SettingError("batch_warmup.start", f"the batch grows from here to batch_size, {self.batch_size}")
        if self.eval.min_delta and self.eval.patience is None:
            raise SettingError("eval.min_delta", "it is for early stopping, which needs eval.patience")
        if self.eval.weights == "ema" and self.ema is None:
            raise SettingError("eval.weights", "there is no average to evaluate. Add 'ema: {decay: 0.999}'")
        if self.follows_plateaus and not self.eval.every:
            raise SettingError("eval.every", "the schedule 'plateau' follows the evaluations, so it needs some")
        if self.precision == "fp16" and self.has_closure:
            raise SettingError("precision", "the loss scale of fp16 cannot change within optimizer.closure. Use bf16")
        if self.sharding == "full" and self.ema is not None and self.ema.device == "cpu":
            raise SettingError("ema.device", "under 'sharding: full' the average is sharded too. Remove this key")
        if self.sharding_group is not None and self.sharding == "none":
            raise SettingError("sharding_group", "nothing is sharded. Set 'sharding' to 'full' or 'optimizer'")
        return self

    @property
    def _given_micro_batch_size(self) -> int | None:
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def has_closure(self) -> bool:
        return any(
            own and own.closure for own in (self.optimizer, *(phase.optimizer for phase in self.phases.values()))
        )

    @property
    def schedules(self) -> list[ScheduleSettings]:
        return [self.schedule, *(phase.schedule for phase in self.phases.values() if phase.schedule)]

    @property
    def follows_plateaus(self) -> bool:
        return any(schedule.name == "plateau" for schedule in self.schedules)

    @property
    def micro_batch_sizes(self) -> list[int]:
        """How each batch is cut: full parts and a short last one, or evenly at the default size."""
        default = default_micro_batch_size(self.batch_size)
        largest = min(self._given_micro_batch_size or default, self.batch_size)
        parts = math.ceil(self.batch_size / largest)
        if largest == default:
            size, larger = divmod(self.batch_size, parts)
            return [size + 1] * larger + [size] * (parts - larger)
        return [largest] * (parts - 1) + [self.batch_size - largest * (parts - 1)]

    def resolved(self, earlier: dict[str, Any] | None = None) -> "Config":
        """With the defaults that follow from other settings filled in. A resumed run keeps its `earlier` ones."""
        earlier = earlier or {}
        update: dict[str, Any] = {}
        if self.epochs is None and self.steps is None:
            update["epochs"] = 1
        if self.precision == "auto":  # at a first start, engine/auto.py has chosen before this
            update["precision"] = earlier.get("precision", "fp32")
        if self.micro_batch_size == "auto":
            update["micro_batch_size"] = earlier.get("micro_batch_size") or default_micro_batch_size(self.batch_size)
        elif self.micro_batch_size is None:
            kept = earlier.get("micro_batch_size") if earlier.get("batch_size") == self.batch_size else None
            update["micro_batch_size"] = kept or default_micro_batch_size(self.batch_size)
        if self.bitwise and self.threads is None:
            update["threads"] = (earlier.get("threads") if earlier.get("bitwise") else None) or 1
        if (earlier.get("checkpoint") or {}).get("weights") == "trainable":
            if "weights" not in self.checkpoint.model_fields_set:
                update["checkpoint"] = self.checkpoint.model_copy(update={"weights": "trainable"})
            if self.init_from is None and earlier.get("init_from"):  # it is a part of the base
                update["init_from"] = InitSettings.model_validate(earlier["init_from"])
        then = earlier.get("eval") or {}
        monitor = self.eval.monitored if self.follows_plateaus else self.eval.monitor
        mode = self.eval.mode or (then.get("mode") if then.get("monitor") == monitor else None)
        update["eval"] = self.eval.model_copy(
            update={
                "monitor": monitor,
                "mode": mode or ("min" if self.eval.lower_is_better else "max"),
                "batch_size": self.eval.batch_size or update.get("micro_batch_size", self.micro_batch_size),
            }
        )
        return self.model_copy(update=update)

    def plain(self) -> dict[str, Any]:
        """As JSON and YAML hold it. Read back, it gives an equal config."""
        values = self.model_dump(mode="json", exclude_none=True, exclude={"options"})
        rules = values["eval"]["every"]
        if len(rules) == 1 and not self.eval.every[0].after.amount:
            values["eval"]["every"] = rules[0]["every"]
        head = {"recipe": values.pop("recipe"), "options": to_jsonable_python(self.options)} if self.recipe else {}
        return {**head, **values}


def _inherit(own: Any, config: dict[str, Any]) -> Any:
    """A phase's optimiser and schedule start from the run's, unless they name another kind."""
    if not isinstance(own, dict):
        return own
    merged = dict(own)
    for section, default_name in (("optimizer", "adamw"), ("schedule", "constant")):
        base = config.get(section) or {}
        base = {"name": base} if isinstance(base, str) else base
        mine = own.get(section)
        if isinstance(mine, dict) and isinstance(base, dict):
            base_name = str(base.get("name", default_name)).lower()
            if str(mine.get("name", base_name)).lower() == base_name:
                merged[section] = {**base, **mine}
    return merged
