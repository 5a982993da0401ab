"""What each process of `samestep train` does: build the job from its recipe, train it, and say how that ended."""

import contextlib
import importlib
import logging
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.checkpoint.lock import FolderLock
from samestep.cluster.resources import tune_allocator
from samestep.config.draft import Draft
from samestep.config.presets import recipe_names
from samestep.config.recipe import check_options, import_recipe
from samestep.config.schema import Config
from samestep.engine.kernels import kernel_settings
from samestep.engine.layout import Split
from samestep.engine.run_folder import RunFolder
from samestep.engine.session import Plan
from samestep.engine.setup import choose_resources
from samestep.errors import FAILED, STOPPED, InputError, Stopped, describe, exit_status
from samestep.parallel.world import World, connect, told_elsewhere
from samestep.processes import STOP_SIGNALS, Member
from samestep.randomness import seed_for_build
from samestep.report import machine
from samestep.report.console import print_error, show_messages
from samestep.report.json_lines import read_records
from samestep.task import Job

if TYPE_CHECKING:
    from samestep.cli.train import TrainCommand

_HEAVY_IMPORT = re.compile(r"^(?:import|from) (torchvision|timm)\b", re.MULTILINE)


def import_ahead(recipe: str) -> None:
    """What takes seconds to import is imported once, before the ranks are forked. A user's own module is not: it may
    start CUDA, or draw its data."""
    names = ["samestep.engine.trainer"]
    if recipe in recipe_names():
        names.append(f"samestep.recipes.{recipe}.recipe")
    elif (file := Path(recipe.rpartition(":")[0])).is_file():
        names += _HEAVY_IMPORT.findall(file.read_text(errors="replace"))
    for name in names:
        with contextlib.suppress(Exception):  # the ranks will meet it too, and say so once
            importlib.import_module(name)


def run_rank(command: "TrainCommand", member: Member) -> int:
    logging.getLogger("samestep").handlers.clear()  # the launcher's, if this process was forked from it
    show_messages(member.rank == 0)
    try:
        world = connect(member, command.config.device)
        tune_allocator(world.device.type, memory_is_short=command.config.sharding != "none")  # before `build`
        with world.watchdog.watching(command.config.timeout.seconds):
            return command.perform(_build(command, world), world)
    except Stopped:
        return STOPPED
    except SystemExit as leaving:
        print_error(f"The task's code ended rank {member.rank} with sys.exit({leaving.code!r}) before the run's end.")
        return FAILED
    except Exception as error:
        text = describe(command.draft.locate(error))
        if not told_elsewhere(error):
            print_error(text)
        if command.on_failure is not None:
            command.on_failure(text)
        return exit_status(error)
    finally:
        for number in STOP_SIGNALS:  # the outcome stands; a late signal must not replace the status
            signal.signal(number, signal.SIG_IGN)


def _build(command: "TrainCommand", world: World) -> Plan:
    """One process on each host goes first, so that a recipe can download or prepare its data."""
    config, plan = command.config.resolved(), None
    threads = choose_resources(config, world)[1]
    for goes_first in (True, False):
        with world.together(), world.watchdog.excusing("building the job"):
            if (world.member.local_rank == 0) == goes_first:
                with kernel_settings(threads, config, world.device):
                    plan = _make_plan(command)
    assert plan is not None
    return plan


def call_recipe(draft: Draft, config: Config) -> tuple[Job, dict[str, Any], frozenset[str]]:
    """The job, its options as plain values, and the names of those that were left to their defaults."""
    recipe = config.recipe or ""
    seed_for_build(config.seed)  # a module may draw its data as it is imported
    function = import_recipe(recipe, draft)
    arguments, record = check_options(function, draft)
    seed_for_build(config.seed)
    job = function(**arguments)
    if not isinstance(job, Job):
        raise InputError(f"The recipe {recipe} must return a samestep.Job, not {type(job).__name__}.")
    return job, record, frozenset(record.keys() - arguments)


def _make_plan(command: "TrainCommand") -> Plan:
    job, record, defaulted = call_recipe(command.draft, command.config)
    config = command.config.model_copy(update={"options": record})
    given = command.arguments
    return Plan(
        job,
        config,
        command.out,
        given.started,
        given.accept_changes,
        given.reset_optimizer,
        defaulted,
        Split(*command.split),
        command.on_every_host,
    )


def record_death(path: Path, reason: str) -> None:
    """For the launcher, when the rank that writes the summary was killed."""
    folder, lock = RunFolder(path), FolderLock(path)
    if folder.events.exists() and not folder.summary.exists():
        lock.acquire()
        try:
            steps = [line.get("step", 0) for line in read_records(folder.metrics)] or [0]
            facts = {"val": {}, "best": None, "versions": machine.versions(), "hardware": {}}
            folder.write_summary({"status": "failed", "step": steps[-1], "reason": reason, **facts})
        finally:
            lock.release()
