"""`samestep train`: check the settings, start the processes, and turn the outcome into an exit status."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from samestep.config.check import check_config
from samestep.config.draft import Draft, read_source
from samestep.config.format_1_presets import as_in_format_1
from samestep.config.limits import check_processes
from samestep.config.recipe import locate_recipe
from samestep.config.schema import Config
from samestep.errors import FAILED, FINISHED, STOPPED, InputError, Stopped, describe
from samestep.fileio.places import absolute_place
from samestep.launch.importing import importing_libraries
from samestep.launch.launchers import find_rank_info, first_of_host
from samestep.logs.console import show_messages
from samestep.processes import RankInfo

if TYPE_CHECKING:
    from torch.distributed import Store

    from samestep.engine.run import RunSpec
    from samestep.parallel.world import World


@dataclass
class Arguments:
    source: str | None
    overrides: list[str]
    out: str | None
    nproc: int | None
    stop_at: int | None = None
    max_restarts: int = 0
    accept_changes: bool = False
    reset_optimizer: bool = False
    started: float = 0.0
    smoke: bool = False


def read_command(draft: Draft) -> Config:
    config = check_config(draft)
    return config.model_copy(update={"recipe": locate_recipe(config.recipe, draft)})


def train(arguments: Arguments) -> int:
    return read_arguments(arguments).start()


def read_arguments(arguments: Arguments) -> "TrainCommand":
    if not arguments.source or not (arguments.out or arguments.smoke):
        missing = "--out DIR" if arguments.source else "SOURCE"
        raise InputError(f"{missing} is missing. The command is: samestep train SOURCE [key=value ...] --out DIR")
    draft = read_source(arguments.source, arguments.overrides)
    if str(serving := draft.values.get("serving")).endswith(".py") and not Path(str(serving)).is_file():
        raise draft.locate(InputError(f"there is no file {serving}.", key="serving"))
    return TrainCommand(draft, read_command(draft), arguments)


def launched_rank_info(nproc: int | None, max_restarts: int = 0) -> RankInfo:
    """The place of this process, or of the first of those that it is to start."""
    check_processes(nproc)
    rank_info, processes = find_rank_info(), nproc or 1
    is_one_for_each_host = rank_info.local_size == 1 and rank_info.launcher_pid is None
    if rank_info.size > 1 and (max_restarts or (processes > 1 and not is_one_for_each_host)):
        flag = "--max-restarts" if max_restarts else "--nproc"
        raise InputError(
            f"{rank_info.launcher} has already started this job's {rank_info.size} processes. Leave out {flag}."
        )
    return first_of_host(rank_info, processes) if processes > 1 or max_restarts else rank_info


@dataclass(frozen=True)
class TrainCommand:
    """Other commands that need the job on several processes replace `perform`."""

    draft: Draft
    config: Config
    arguments: Arguments
    split: tuple[bool, bool] = (False, False)
    """Whether the platform has split the training data, and the validation data, among the hosts."""
    on_every_host: bool = True
    """False on SageMaker, which uploads the folders of all hosts to one place."""
    on_failure: Callable[[str], None] | None = None
    on_end: Callable[["TrainCommand", int], None] | None = None
    """Called on rank 0 with the status of a finish or a stop, while the other ranks wait."""

    @property
    def out(self) -> str:
        return absolute_place(self.arguments.out or "")

    @property
    def folder(self) -> Path:
        return Path(self.out)

    def start(self) -> int:
        processes, max_restarts = self.arguments.nproc or 1, self.arguments.max_restarts
        rank_info = launched_rank_info(processes, max_restarts)
        if processes == 1 and not max_restarts:
            return self.run_rank(rank_info)
        return self.launch(rank_info)

    def perform(self, spec: "RunSpec", world: "World") -> int:
        """On every rank, once the job is built."""
        from samestep.engine.session import Session

        session = Session(spec, world, is_synced=not self.on_every_host)
        with contextlib.suppress(Stopped):
            for _ in session.steps(self.arguments.stop_at, yields_steps=False):
                pass
        status = FINISHED if session.summary.get("status") == "finished" else STOPPED
        if self.on_end is not None:
            with world.together(), world.watchdog.excusing("handing the results over"):
                if world.is_first:
                    self.on_end(self, status)
        return status

    def record_death(self, verdict: str) -> None:
        """For the launcher, when the rank that writes the summary was killed."""
        from samestep.logs.run_log import write_failure_summary

        with contextlib.suppress(OSError, InputError):
            write_failure_summary(self.folder, verdict)

    def run_rank(self, rank_info: RankInfo) -> int:
        with importing_libraries():
            from samestep.launch.rank import run_rank  # the first import of PyTorch

        return run_rank(self.work, rank_info, self.config.device, self.config.timeout.seconds, self._explain)

    def work(self, world: "World") -> int:
        return self.perform(self.build_spec(world), world)

    def build_spec(self, world: "World") -> "RunSpec":
        from samestep.cli.job import build_job
        from samestep.data.assignment import Split
        from samestep.engine.run import RunSpec

        built, given = build_job(self.draft, self.config, world), self.arguments
        return RunSpec(
            job=built.job,
            config=self.config.model_copy(update={"options": built.options}),
            out=self.out,
            started=given.started,
            accept_changes=given.accept_changes,
            reset_optimizer=given.reset_optimizer,
            defaulted_options=built.defaulted_options,
            split=Split(*self.split),
            on_every_host=self.on_every_host,
            as_format_1=self._as_format_1 if built.had_other_data_in_format_1 or as_in_format_1(self.draft) else None,
        )

    def _as_format_1(self, spec: "RunSpec") -> "RunSpec":
        from samestep.cli.job import call_recipe

        draft = as_in_format_1(self.draft)
        config = spec.config if draft is None else read_command(draft)
        built = call_recipe(draft or self.draft, config, as_format_1=True)
        config = config.model_copy(update={"options": built.options})
        return replace(spec, job=built.job, config=config, defaulted_options=built.defaulted_options, as_format_1=None)

    def _explain(self, error: Exception) -> str:
        text = describe(self.draft.locate(error))
        if self.on_failure is not None:
            self.on_failure(text)
        return text

    def launch(self, first: RankInfo) -> int:
        # Asking CUDA itself how many devices there are would make it unusable in forked ranks.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        with importing_libraries():
            from samestep.cli.job import import_ahead
            from samestep.launch.causes import naming_causes
            from samestep.launch.local import launch
            from samestep.parallel.watchdog import report_death

        verdicts = []

        def on_death(store: "Store | None", dead_rank: int, exit_code: int) -> bool:
            verdicts.append(report_death(store, dead_rank, exit_code))
            return verdicts[-1] is not None

        show_messages(True)
        with naming_causes(), importing_libraries():
            import_ahead(self.config.recipe or "")
        status = launch(self.run_rank, first, self.arguments.max_restarts, on_death)
        if status == FAILED and verdicts and (verdict := verdicts[-1]):
            if self.on_failure is not None:
                self.on_failure(verdict)
            self.record_death(verdict)
        return status
