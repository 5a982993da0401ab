"""`samestep train`: check the settings, start the processes, and turn the outcome into an exit status."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from samestep.cluster.launchers import find_member
from samestep.config.check import check_config
from samestep.config.draft import Draft, read_source
from samestep.config.recipe import locate_recipe
from samestep.config.schema import Config
from samestep.errors import FAILED, InputError
from samestep.processes import Member
from samestep.report.console import show_messages

if TYPE_CHECKING:
    from torch.distributed import Store


def read_command(source: str, overrides: list[str]) -> tuple[Draft, Config]:
    draft = read_source(source)
    for assignment in overrides:
        draft.override(assignment)
    config = check_config(draft)
    return draft, config.model_copy(update={"recipe": locate_recipe(config.recipe, draft)})


@dataclass(frozen=True)
class TrainCommand:
    draft: Draft
    config: Config
    out: str
    stop_at: int | None
    accept_changes: bool
    reset_optimizer: bool
    started: float

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser().absolute()

    def start(self, processes: int | None, max_restarts: int) -> int:
        member = find_member()
        if member.size > 1 and ((processes or 1) > 1 or max_restarts):
            flag = "--nproc" if (processes or 1) > 1 else "--max-restarts"
            raise InputError(f"{member.launcher} has already started this job's processes. Leave out {flag}.")
        if not self.out:
            raise InputError("--out is empty. Name the run folder.")
        if (processes or 1) == 1 and not max_restarts:
            return self.run_rank(member)
        return self._launch(processes or 1, max_restarts)

    def run_rank(self, member: Member) -> int:
        from samestep.cli.rank import run_rank  # the first import of PyTorch

        return run_rank(self, member)

    def _launch(self, processes: int, max_restarts: int) -> int:
        from samestep.cli import rank
        from samestep.cluster.local import launch
        from samestep.parallel.watchdog import report_death

        verdicts = []

        def on_death(store: "Store", dead_rank: int, exit_code: int) -> bool:
            verdicts.append(report_death(store, dead_rank, exit_code))
            return verdicts[-1] is not None

        show_messages(True)
        rank.import_ahead()
        status = launch(self.run_rank, processes, max_restarts, on_death)
        if status == FAILED and verdicts and verdicts[-1]:
            with contextlib.suppress(OSError, InputError):
                rank.record_death(self.folder, verdicts[-1])
        return status
