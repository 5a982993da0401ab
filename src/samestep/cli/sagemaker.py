"""`samestep train` as a SageMaker training job: hyperparameters and channels in, model and failure reason out."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from samestep.cli.train import Arguments, TrainCommand, read_command
from samestep.compat import sagemaker as script
from samestep.config.check import explain
from samestep.config.draft import Draft, read_source
from samestep.config.limits import check_processes
from samestep.errors import FINISHED, STOPPED, InputError, RunError
from samestep.fileio import files
from samestep.fileio.places import is_url
from samestep.launch.launchers import find_rank_info
from samestep.launch.sagemaker import SageMaker
from samestep.logs.console import show_messages
from samestep.settings import Count, PositiveCount, Settings

logger = logging.getLogger(__name__)

# The options that a channel is given as: the first that the recipe has, after one of the channel's own name.
_TRAIN_CHANNELS = ("train", "training", "data")
_VAL_CHANNELS = ("val", "valid", "validation")
_STOPPED = (
    "Stopped early{}, and saved. The run can be resumed: start the job again with the same checkpoint S3 address. "
    "The model folder holds the current weights."
)
_PATIENCE_SECONDS = 30.0


class _Flags(Settings):
    """Hyperparameters that stand for the command's arguments. All others are settings."""

    source: str | None = None
    nproc: PositiveCount | None = None
    stop_at: Count | None = None
    max_restarts: Count | None = None
    accept_changes: bool | None = None
    reset_optimizer: bool | None = None
    instance_group: Any = None


def train_on_sagemaker(platform: SageMaker, arguments: Arguments, script_flags: Sequence[str] = ()) -> int:
    """Without a source or a recipe, this stands in for the example script, which may also be given `script_flags`."""
    try:
        hosts, current = platform.hosts()
        if current not in hosts:
            show_messages(True)
            logger.info("%s is not in the instance group that trains, and has nothing to do.", current)
            return FINISHED
        given, arguments = _take_own_flags(platform, arguments)
        if arguments.source is None and "recipe" not in given:
            draft, platform, arguments = _as_script(platform, arguments, [*script_flags, *_take_script_flags(given)])
        elif script_flags:
            raise InputError("The example script's flags do not go with the hyperparameter 'source' or 'recipe'.")
        else:
            draft = read_source(arguments.source) if arguments.source else Draft({})
        command = _command(platform, arguments, draft, given)
        rank_info = find_rank_info()
        if rank_info.launcher == "none":
            check_processes(command.arguments.nproc)
            status = command.launch(platform.first_rank_info(command.arguments.nproc or _gpus(platform) or 1))
            is_first = current == hosts[0]
        else:  # the toolkit has started torchrun or mpirun
            status, is_first = command.start(), rank_info.rank == 0
    except InputError as error:
        platform.report_failure(str(error))
        raise
    _report(platform, command, status, is_first)
    return status


def _take_own_flags(platform: SageMaker, arguments: Arguments) -> tuple[dict[str, Any], Arguments]:
    """The other hyperparameters, and the arguments with those that stand for them."""
    given: dict[str, Any] = {key: None if value == "" else value for key, value in platform.hyperparameters().items()}
    own = {name: given.pop(key) for key in list(given) if (name := key.replace("-", "_")) in _Flags.model_fields}
    try:
        flags = _Flags(**own).model_dump(exclude_none=True, exclude={"instance_group"})
    except ValidationError as error:
        raise explain(error, _Flags, Draft(own, "hyperparameters")) from None
    return given, dataclasses.replace(arguments, **flags)


def _take_script_flags(given: dict[str, Any]) -> list[str]:
    """Spelt as the toolkit would pass them: one letter gets one dash, and an empty value leaves a bare switch."""
    known, words = script.script_flags()._option_string_actions, []
    for key in list(given):
        if (flag := f"-{key}" if len(key) == 1 else f"--{key}") in known:
            value = given.pop(key)
            words.append(flag if value is None else f"{flag}={value if isinstance(value, str) else json.dumps(value)}")
    return words


def _as_script(platform: SageMaker, arguments: Arguments, words: list[str]) -> tuple[Draft, SageMaker, Arguments]:
    given, rank_info, hosts = script.script_flags().read(words), find_rank_info(), platform.hosts()[0]
    if not given.train_dir and not platform.channels().keys() & set(_TRAIN_CHANNELS):
        raise InputError(
            "Nothing to train. Give the hyperparameter 'source': a preset, or a YAML file in the image; "
            "or, for the example script's classifier, a channel 'train'."
        )
    if rank_info.launcher == "none":
        stated = _gpus(platform) if given.num_gpus is None else given.num_gpus
        arguments = dataclasses.replace(arguments, nproc=arguments.nproc or stated or 1)
    processes = len(hosts) * (arguments.nproc or 1) if rank_info.launcher == "none" else rank_info.size
    translation = script.translate([f"--hosts={json.dumps(hosts)}", *words], processes)
    show_messages(rank_info.local_rank == 0)
    logger.info("There is no 'source', so the hyperparameters are read as the example script's flags.")
    for warning in translation.warnings:
        logger.warning("%s", warning)
    draft = Draft(translation.config, "hyperparameters")
    for option in draft.values["options"].keys() & {"data", "val_data"}:  # a folder that is named wins over a channel
        draft.set(f"options.{option}", folder := draft.values["options"][option], folder)
    # Here the two folders keep their own meanings: the run is in one, and its model is handed over in the other.
    draft.values.pop("checkpoint", None)
    if given.model_dir:
        platform = dataclasses.replace(platform, environment={**platform.environment, "SM_MODEL_DIR": given.model_dir})
    return draft, platform, dataclasses.replace(arguments, out=arguments.out or given.model_chkpt_dir)


def _command(platform: SageMaker, arguments: Arguments, draft: Draft, given: dict[str, Any]) -> TrainCommand:
    arguments = dataclasses.replace(arguments, out=arguments.out or str(platform.checkpoint_folder))
    channels = platform.channels()
    draft.override_place = "hyperparameters"
    for assignment in arguments.overrides:
        draft.override(assignment)
    # The SDK exports each hyperparameter as a shell variable, and a dot in its name would end the job there.
    for key, value in sorted({key.replace("__", "."): value for key, value in given.items()}.items()):
        if isinstance(value, str):
            draft.override(f"{key}={value}")
        else:
            draft.set(key, value, str(value))
    for name, folder in channels.items():
        usual = ["data"] if name in _TRAIN_CHANNELS else ["val_data"] if name in _VAL_CHANNELS else []
        draft.offers[f"the channel '{name}'"] = ([name, *usual], str(folder))
    split_train = any(map(platform.is_split, _TRAIN_CHANNELS))
    split_val = any(map(platform.is_split, _VAL_CHANNELS)) if channels.keys() & set(_VAL_CHANNELS) else split_train
    # The checkpoint folders of all hosts are merged in S3, where their files must not clash.
    split, hand_over = (split_train, split_val), functools.partial(_hand_over, platform)
    return TrainCommand(draft, read_command(draft), arguments, split, False, platform.report_failure, hand_over)


def _gpus(platform: SageMaker) -> int:
    if (stated := platform.environment.get("SM_NUM_GPUS", "")).isdecimal():
        return int(stated)
    import torch

    return torch.cuda.device_count()  # this does not start CUDA, so the ranks can still be forked


def _hand_over(platform: SageMaker, command: TrainCommand, status: int) -> None:
    """On rank 0, before any rank ends: torchrun and mpirun would then kill it."""
    with files.explaining(f"copy the results to {platform.model_folder}"):
        summary = _copy_results(platform, command.out, with_model=True)
    platform.failure_file.unlink(missing_ok=True)  # from an attempt that a restart has made good
    if status == STOPPED:
        platform.report_failure(_STOPPED.format(f" at step {summary['step']}" if "step" in summary else ""))


def _report(platform: SageMaker, command: TrainCommand, status: int, is_first: bool) -> None:
    if status == FINISHED:
        platform.failure_file.unlink(missing_ok=True)
    elif status == STOPPED:
        platform.report_failure(_STOPPED.format(""))
    else:
        summary = {}
        with contextlib.suppress(OSError, RunError, InputError):  # the first failure matters more
            summary = _copy_results(platform, command.out, with_model=False) if is_first else {}
        platform.report_failure(summary.get("reason") or f"Training failed with status {status}. The log says why.")


def _copy_results(platform: SageMaker, out: str, *, with_model: bool) -> dict[str, Any]:
    """Returns the run's summary."""
    from samestep.checkpoint.remote import RemoteFolder
    from samestep.checkpoint.run_folder import RunFolder

    with tempfile.TemporaryDirectory(prefix="samestep-") as local:
        folder = RunFolder(Path(local if is_url(out) else out), out)
        logs = [*folder.history, folder.summary]
        if is_url(out):
            remote = RemoteFolder(out, _PATIENCE_SECONDS * with_model)
            weights = [name for name in remote.names() if with_model and re.fullmatch(r"\w+\.safetensors", name)]
            remote.fetch_files([*weights, *(path.name for path in logs)], folder.path)
        model = [*folder.path.glob("*.safetensors"), folder.config, folder.summary] if with_model else []
        for target, paths in ((platform.model_folder, model), (platform.output_folder, [*logs, folder.images])):
            target.mkdir(parents=True, exist_ok=True)
            for path in (path for path in paths if path.exists()):
                if path.is_dir():
                    shutil.copytree(path, target / path.name, dirs_exist_ok=True)
                elif path.parent != target:  # the script's two folders may be the same
                    shutil.copyfile(path, target / path.name)
        return folder.read_summary()
