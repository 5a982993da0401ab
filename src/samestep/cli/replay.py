"""`samestep replay`: take a run's steps again, compare them with its log, and look into one.

It goes twice. The first time nothing is added to the steps, so that they can meet the log to the bit, and the state
before the candidates is saved aside. The second time it goes from there to the worst, and takes that apart.
"""

import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.cli.evaluate import read_run_config
from samestep.cli.train import Arguments, TrainCommand
from samestep.config.draft import Draft
from samestep.config.schema import Config
from samestep.errors import InputError
from samestep.processes import stop_request
from samestep.runs import outputs
from samestep.runs.replay_plan import Plan, make_plan
from samestep.runs.saved_run import SavedRun

if TYPE_CHECKING:
    from samestep.parallel.world import World


@dataclass(frozen=True)
class Wishes:
    step: int
    exact: bool = False
    phase: str | None = None
    detect_anomaly: bool = False
    pdb: bool = False
    batch_file: Path | None = None


@dataclass(frozen=True)
class ReplayCommand(TrainCommand):
    run: SavedRun = field(kw_only=True)
    plan: Plan = field(kw_only=True)
    wishes: Wishes = field(kw_only=True)

    def work(self, world: "World") -> int:
        from samestep.cli.replaying import Replay

        plan = world.broadcast(self.plan)  # a live run may have gone on while the ranks were reading its logs
        return Replay(replace(self, plan=plan), world).perform()

    def for_settings(self, settings: dict[str, Any]) -> "ReplayCommand":
        draft, config = _read(self.run, settings, self.arguments.overrides)
        return replace(self, draft=draft, config=config)

    def record_death(self, verdict: str) -> None:
        """The run is not this command's to change."""


def _read(run: SavedRun, settings: dict[str, Any], overrides: list[str]) -> tuple[Draft, Config]:
    return read_run_config(run, ["detect_anomaly=false", *overrides], settings)


def replay(run: SavedRun, overrides: list[str], wishes: Wishes, nproc: int | None, overwrite: bool) -> int:
    if (file := wishes.batch_file) is not None:
        if run.folder.holds(file):
            raise InputError(f"--out: {file} is one of the run's own files. Choose another.")
        outputs.refuse_to_overwrite([] if overwrite else [file])
    plan = make_plan(run, wishes.step, exact=wishes.exact)
    if plan.failed and wishes.phase is not None:
        raise InputError(f"--phase: the run failed in step {wishes.step}, which is taken again whole. Leave this out.")
    draft, config = _read(run, plan.leg_at(plan.first).config, overrides)
    with stop_request.listening(), tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        arguments = Arguments(None, overrides, scratch, nproc, started=time.monotonic())
        return ReplayCommand(draft, config, arguments, run=run, plan=plan, wishes=wishes).start()
