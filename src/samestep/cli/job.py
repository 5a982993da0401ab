"""Building a command's job from its recipe."""

import contextlib
import importlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from samestep.config.draft import Draft
from samestep.config.presets import recipe_names
from samestep.config.recipe import check_options, import_recipe
from samestep.config.schema import Config
from samestep.engine.backend_flags import BackendFlags
from samestep.errors import InputError
from samestep.fileio.listing import building
from samestep.job import Job
from samestep.launch.importing import collecting_rarely
from samestep.launch.resources import choose_workers_and_threads, tune_allocator
from samestep.parallel.world import World
from samestep.randomness import seed_for_build

_HEAVY_IMPORT = re.compile(r"^(?:import|from) (torchvision|timm)\b", re.MULTILINE)


def import_ahead(recipe: str) -> None:
    """What takes seconds to import is imported once, before the ranks are forked. A user's own module is not: it may
    start CUDA, or draw its data."""
    names = ["samestep.engine.session"]
    if recipe in recipe_names():
        names.append(f"samestep.recipes.{recipe}.recipe")
    elif (file := Path(recipe.rpartition(":")[0])).is_file():
        names += _HEAVY_IMPORT.findall(file.read_text(errors="replace"))
    for name in names:
        with contextlib.suppress(Exception):  # the ranks will meet it too, and say so once
            importlib.import_module(name)


class BuiltJob(NamedTuple):
    job: Job
    options: dict[str, Any]
    """As plain values, with the defaults."""
    defaulted_options: frozenset[str]
    had_other_data_in_format_1: bool


def build_job(draft: Draft, config: Config, world: World) -> BuiltJob:
    """A collective. One process on each host goes first, so that a recipe can download or prepare its data."""
    resolved, device = config.resolved(), world.device
    tune_allocator(device.type, memory_is_short=config.sharding != "none")
    _, threads = choose_workers_and_threads(world.rank_info, resolved.workers, resolved.threads, device.type)
    for goes_first in (True, False):
        with world.together(), world.watchdog.excusing("building the job"):
            if (world.rank_info.local_rank == 0) == goes_first:
                with BackendFlags(resolved, threads, device).applied():
                    built = call_recipe(draft, config)
    return built


def call_recipe(draft: Draft, config: Config, *, as_format_1: bool = False) -> BuiltJob:
    recipe = config.recipe or ""
    seed_for_build(config.seed)  # a module may draw its data as it is imported
    with collecting_rarely():
        function = import_recipe(recipe, draft)
    arguments, record = check_options(function, draft)
    seed_for_build(config.seed)
    with building(as_format_1=as_format_1) as rules:
        job = function(**arguments)
    if not isinstance(job, Job):
        raise InputError(f"The recipe {recipe} must return a samestep.Job, not {type(job).__name__}.")
    return BuiltJob(job, record, frozenset(record.keys() - arguments), rules.made_a_difference)
