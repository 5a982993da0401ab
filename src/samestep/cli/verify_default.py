"""The part of `samestep verify` that goes without `bitwise`: the default mode, and a plain loop.

These round differently, so they are compared within a tolerance. All take small steps of clipped SGD, since Adam makes
a full step of a gradient that is mere rounding.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.cli.verify_runs import Attempt
from samestep.config.schema import Config
from samestep.errors import FINISHED, abridge
from samestep.optim.settings import GroupSettings, OptimizerSettings, ScheduleSettings

if TYPE_CHECKING:
    from torch import Tensor

    from samestep.engine.run import RunSpec
    from samestep.parallel.world import World
    from samestep.task import Phase

TOLERANCE = 0.05
"""Of the distance that the parameters have moved."""
_NUDGE = 1e-5
"""A relative change of the first weights that stands for the rounding of a long sum in float32."""
_SPREAD = 3
"""Two runs that rounding has driven apart may differ this many times as much as two others."""
_PLAIN = ("plain", "nudged")


@dataclass(frozen=True)
class DefaultAttempt(Attempt):
    is_plain: bool = False
    is_nudged: bool = False

    def perform(self, spec: "RunSpec", world: "World") -> int:
        task: Any = spec.job.task
        task.phases = functools.partial(_without_functions, task.phases)
        job = replace(spec.job, optimizer=None, schedule=None, import_state=None, val=None)
        spec = replace(spec, job=job, config=_with_sgd(spec.config))
        return self._train_plainly(spec, world) if self.is_plain else super().perform(spec, world)

    def _train_plainly(self, spec: "RunSpec", world: "World") -> int:
        import torch

        from samestep.cli.plain_loop import PlainLoop
        from samestep.engine.start import start

        untouched = {"activation_checkpointing": [], "compile": False, "sharding": "none"}
        untouched |= {"memory_format": "as_built"} if spec.config.memory_format == "auto" else {}
        spec = replace(spec, config=spec.config.model_copy(update=untouched))
        run, state, _ = start(spec, world, None, to_train=True)
        self.folder.mkdir()
        parameters = dict(state.task.named_parameters())
        torch.save({name: p.detach() for name, p in parameters.items()}, self.folder / "first.pt")
        notes = {"narrow": [name for name, p in parameters.items() if p.requires_grad and p.element_size() < 4]}
        (self.folder / "notes.json").write_text(json.dumps(notes))
        with _nudged(parameters.values() if self.is_nudged else ()):
            (loop := PlainLoop(run, state)).train()
        torch.save({name: p.detach() for name, p in parameters.items()}, self.folder / "last.pt")
        (self.folder / "notes.json").write_text(json.dumps(notes | {"chained": sorted(loop.chained_buffers)}))
        return FINISHED


@contextlib.contextmanager
def _nudged(parameters: Iterable["Tensor"]) -> Iterator[None]:
    """The nudge is taken out again, so that only its effect on the updates is left."""
    nudges = {p: _NUDGE * p.detach() * p.new_empty(p.shape).normal_() for p in parameters if p.requires_grad}
    for parameter, nudge in nudges.items():
        parameter.detach().add_(nudge)
    yield
    for parameter, nudge in nudges.items():
        parameter.detach().sub_(nudge)


def _without_functions(phases: Callable[[], Iterable["Phase"]]) -> list["Phase"]:
    return [replace(phase, optimizer=None, schedule=None) for phase in phases()]


def _with_sgd(config: Config) -> Config:
    from samestep.cli.plain_loop import CLIP_NORM, RATE

    def sgd(given: OptimizerSettings) -> OptimizerSettings:
        groups = [GroupSettings(match=group.match, frozen=group.frozen) for group in given.groups]
        return OptimizerSettings(name="sgd", lr=RATE, momentum=0, weight_decay=0, clip_norm=CLIP_NORM, groups=groups)

    phases = {
        name: own.model_copy(update={"optimizer": own.optimizer and sgd(own.optimizer), "schedule": None})
        for name, own in config.phases.items()
    }
    settings = {"optimizer": sgd(config.optimizer), "schedule": ScheduleSettings(), "phases": phases}
    return config.model_copy(update=settings | {"bitwise": False, "precision": "fp32", "tf32": False})


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""

    @property
    def differs(self) -> bool:
        return self.verdict == "DIFFERENT"


class DefaultTrials:
    def __init__(self, attempt: DefaultAttempt, scratch: Path) -> None:
        self._attempt, self._scratch = attempt, scratch
        self._failures = {"plain": self._run("plain", 1), "one": self._run("one", 1), "both": self._run("both", 2)}
        notes = scratch / "plain" / "notes.json"
        self._notes: dict[str, list[str]] = json.loads(notes.read_text()) if notes.exists() else {}

    def _run(self, name: str, nproc: int, **changes: Any) -> str | None:
        arguments = replace(self._attempt.arguments, out=str(self._scratch / name), nproc=nproc)
        status, output = replace(self._attempt, arguments=arguments, is_plain=name in _PLAIN, **changes).run_apart()
        return None if status == FINISHED else output

    def on_two(self) -> Outcome:
        return self._compare("both", "one")

    def against_plain_loop(self) -> Outcome:
        if failure := self._failures["plain"]:
            return Outcome("skipped", f"The task has no plain equivalent, as it fails there: {failure}")
        outcome = self._compare("one", "plain")
        if outcome.differs and not self._failures["one"] and (chained := self._notes["chained"]):
            return Outcome(
                "skipped",
                f"The task has no plain equivalent: its forward pass changes {abridge(chained)}. In a plain loop the "
                "next micro-batch would see that. Here all start from the same value.",
            )
        return outcome

    def _compare(self, name: str, reference: str) -> Outcome:
        if failure := self._failures[name] or self._failures[reference]:
            return Outcome("DIFFERENT", f"It failed: {failure}")
        if not self._notes:
            return Outcome("skipped", "The first weights could not be had.")
        if narrow := self._notes["narrow"]:
            return Outcome("skipped", f"Rounding would hide any difference in 16-bit weights: {abridge(narrow)}.")
        gaps = self._gaps(name, reference)
        if (share := math.hypot(*gaps.values())) <= TOLERANCE:
            return Outcome(f"the same, within {share:.0e} of the distance moved")
        if share <= _SPREAD * self._share_of_rounding:
            return Outcome(
                "undecided",
                f"They differ by {share:.0%} of the distance moved, but this task magnifies rounding: a change of "
                f"{_NUDGE:.0e} in its first weights alters a plain loop by {self._share_of_rounding:.0%}. "
                "Fewer --steps may decide it.",
            )
        worst = sorted(gaps, key=gaps.__getitem__, reverse=True)[:3]
        return Outcome("DIFFERENT", f"By {share:.0%} of the distance moved, most in {', '.join(worst)}.")

    @functools.cached_property
    def _share_of_rounding(self) -> float:
        """Deep networks with batch norm can turn a last bit into a tenth of the distance within four steps."""
        # This process has computed by now, and a fork of it would hang in OpenMP.
        if self._failures["plain"] or self._run("nudged", 1, is_nudged=True, in_new_interpreter=True):
            return 0
        return math.hypot(*self._gaps("nudged", "plain").values())

    def _gaps(self, name: str, reference: str) -> dict[str, float]:
        """For each parameter, as a share of the distance that all have moved."""
        first, ours, theirs = self._read("plain", "first.pt"), self._weights(name), self._weights(reference)
        moved = math.hypot(*_distances(theirs, first, first).values()) or 1e-12
        return {key: gap / moved for key, gap in _distances(ours, theirs, first).items()}

    def _read(self, name: str, file: str) -> dict[str, Any]:
        import torch

        return torch.load(self._scratch / name / file, map_location="cpu", weights_only=True)

    def _weights(self, name: str) -> dict[str, Any]:
        from samestep.checkpoint.weights import load_weights

        return self._read(name, "last.pt") if name in _PLAIN else load_weights(self._scratch / name)


def _distances(ours: dict[str, Any], theirs: dict[str, Any], names: Iterable[str]) -> dict[str, float]:
    """A state dict may hold a parameter under another name, or not at all."""
    pairs = {name: (ours[name], theirs[name]) for name in names if name in ours and name in theirs}
    return {
        name: (a - b).masked_fill(a == b, 0).norm().item()  # equal infinities are no difference
        for name, (a, b) in pairs.items()
        if a.is_floating_point() or a.is_complex()
    }
