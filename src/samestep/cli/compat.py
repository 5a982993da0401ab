"""`samestep compat NAME FLAGS...`: a public script's command line, as a config."""

import contextlib
import importlib
import json
import logging
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.checkpoint.remote import RemoteFolder
from samestep.checkpoint.run_folder import RunFolder
from samestep.cli.train import Arguments, TrainCommand, launched_rank_info, read_command
from samestep.compat.translation import Flags, RunFacts, Translation, keep_as_stored
from samestep.compat.values import count, positive_count
from samestep.config.draft import Draft
from samestep.config.schema import Config
from samestep.errors import FINISHED, InputError, RunError, suggest
from samestep.fileio import yaml_text
from samestep.fileio.json_lines import strict
from samestep.fileio.places import absolute_place, is_url
from samestep.launch.sagemaker import SageMaker
from samestep.logs.console import show_messages

if TYPE_CHECKING:
    from samestep.engine.run import RunSpec
    from samestep.parallel.world import World

logger = logging.getLogger(__name__)

SCRIPTS = {
    "sagemaker": "classification",
    "autodeeplab": "segmentation",
    "deepcam": "climate",
    "dlas": "graph",
    "simpl": "forecasting",
}
"""Each with the recipe that replaces it, whose name will do as well."""
_PATIENCE_SECONDS = 10
_DATA_FLAGS = {"sagemaker": "--train_dir", "autodeeplab": "--data"}


def _own_flags() -> Flags:
    flags = Flags("NAME", f"Train with the flags of a public script: {', '.join(SCRIPTS)}.", add_help=False)
    flags.add_argument("--out", metavar="DIR", help="The run folder, in place of the script's own")
    flags.add_argument("--nproc", type=positive_count, metavar="N", help="Processes to start on this host")
    flags.add_argument("--stop-at", type=count, metavar="STEP", help="Save and exit 75 at this step")
    flags.add_argument("--accept-changes", action="store_true", help="Resume although the settings have changed")
    flags.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="Replace a setting of the config"
    )
    flags.add_argument(
        "--eval-only", action="store_true", help="Score the weights that the flags name, and write nothing"
    )
    flags.add_argument("--print-config", action="store_true", help="Print the config, and do not train")
    return flags


def _script(name: str) -> str:
    names = {script: script for script in SCRIPTS} | {recipe: script for script, recipe in SCRIPTS.items()}
    if (key := name.lower().replace("-", "").replace("dlartschool", "dlas")) not in names:
        raise InputError(f"samestep compat: there is no script '{name}'. {suggest(name, SCRIPTS)}")
    return names[key]


def _stored_config(*places: str | None) -> dict[str, Any] | None:
    """From the run's folder, or else from its mirror."""
    for place in filter(None, places):
        with tempfile.TemporaryDirectory() as copy, contextlib.suppress(RunError, OSError):
            folder = RunFolder(Path(copy if is_url(place) else place))
            if is_url(place):
                RemoteFolder(place, _PATIENCE_SECONDS).fetch_files([folder.config.name], folder.path)
            if folder.config.is_file() and folder.is_run():
                return folder.read_config()
    return None


def _for_run(translation: Translation, out: str | None, assignments: list[str]) -> Translation:
    given = {key: text for key, _, text in (assignment.partition("=") for assignment in assignments)}
    out = out and absolute_place(out)
    stored = _stored_config(
        out, given.get("checkpoint.mirror") or translation.config.get("checkpoint", {}).get("mirror")
    )
    source = _checkpoint_of(translation.config.get("options", {}))
    if translation.for_run is not None:
        translation = translation.for_run(RunFacts(out, stored, tuple(given)))
    elif stored is not None:
        keep_as_stored(translation.config, stored)
    if stored is not None and source is not None:
        began_with = (_checkpoint_of(stored.get("options", {})), (stored.get("init_from") or {}).get("path"))
        text = f"{out} holds a run, which goes on from its own checkpoint. To take {source}, choose another --out."
        translation.warnings += [] if source in began_with else [text]
    return translation


def _checkpoint_of(options: dict[str, Any]) -> str | None:
    return options.get("resume_from") or (options.get("dlas") or {}).get("start", {}).get("state_file")


class _ScoreCommand(TrainCommand):
    def perform(self, spec: "RunSpec", world: "World") -> int:
        from samestep.engine.session import Session

        if not spec.job.val:
            raise InputError("These flags name no validation set, so there is nothing to score.")
        if spec.config.ema is not None:
            logger.info("The weights that the flags name are scored, and stand in for their average too.")
        evaluation = Session(replace(spec, out=None), world).evaluate()
        if world.is_first:
            print(json.dumps(strict(evaluation.values), indent=2), file=sys.__stdout__, flush=True)
        return FINISHED

    def record_death(self, verdict: str) -> None:
        """There is no run."""


def _names_weights(config: Config) -> bool:
    options = config.options
    networks = [entry for entry in (options.get("networks") or {}).values() if entry and not entry.get("frozen")]
    return bool(config.init_from or _checkpoint_of(options) or any(entry.get("weights") for entry in networks))


def compat(words: list[str]) -> int:
    started, flags = time.monotonic(), _own_flags()
    if not words or {"-h", "--help"} & set(words):
        print(flags.format_help())
        if not words or words[0].startswith("-"):
            return FINISHED
    script = _script(words[0])
    platform = SageMaker.detect() if script == "sagemaker" and "--print-config" not in words else None
    if platform is not None:  # the hyperparameters are read from their file, and need not all be flags
        words = platform.without_toolkit_arguments(words)
    own, theirs = flags.parse_known_args(words[1:])
    arguments = Arguments(
        None, own.set, own.out, own.nproc, own.stop_at, accept_changes=own.accept_changes, started=started
    )
    if platform is not None:
        from samestep.cli.sagemaker import train_on_sagemaker

        return train_on_sagemaker(platform, arguments, theirs)
    rank_info = launched_rank_info(own.nproc)
    processes = rank_info.size if rank_info.size > 1 else own.nproc or 1
    translation: Translation = importlib.import_module(f"samestep.compat.{script}").translate(theirs, processes)
    if script != "sagemaker" and not translation.only_evaluates and not own.eval_only:
        translation = _for_run(translation, own.out or translation.out, own.set)
    show_messages(rank_info.rank == 0)
    for warning in translation.warnings:
        logger.warning("%s", warning)
    draft = Draft(translation.config, f"the flags of {script}")
    for assignment in own.set:
        draft.override(assignment)
    config = read_command(draft)
    if own.print_config:
        sys.stdout.flush()
        sys.stdout.buffer.write(yaml_text.dump(draft.values).encode())  # a config is UTF-8 in any locale
        return FINISHED
    if script in _DATA_FLAGS and "data" not in config.options:
        raise InputError(f"samestep compat {script}: {_DATA_FLAGS[script]} DIR is missing: it names the data's folder.")
    if own.eval_only or translation.only_evaluates:
        if not _names_weights(config):
            raise InputError("--eval-only: the flags name no weights. For a run of samestep, use: samestep eval RUN")
        return _ScoreCommand(draft, config, arguments).start()
    if not own.out and not translation.out:
        raise InputError("--out DIR is missing: these flags name no folder for the run.")
    if own.out and translation.out:
        logger.info("--out takes the place of the script's own folder, %s.", translation.out)
    arguments.out = own.out or translation.out
    return TrainCommand(draft, config, arguments).start()
