"""The SageMaker example that fine-tunes a torchvision classifier. See docs/compat/sagemaker.md."""

import json
import os
from argparse import Namespace

from samestep.compat.translation import Flags, Translation
from samestep.compat.values import amount, boolean, count, place, positive_count
from samestep.config.draft import read_source

_MODELS = ("resnet", "densenet", "mobilenetv2", "mnasnet")
_APEX_BATCH = 256


def _host_names(text: str) -> list[str]:
    names = json.loads(text) if text.startswith("[") else text.split(",")
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(text)
    return names


def script_flags() -> Flags:
    flags = Flags("sagemaker", "Fine-tune a classifier, with the flags of the SageMaker example script.")
    add, environment = flags.add_argument, os.environ
    add("--model_name", choices=_MODELS, default="mobilenetv2")
    add("--lr", type=amount, default=0.001, help="It is multiplied by the number of processes.")
    add("--batch_size", type=positive_count, default=128, help="For each process.")
    add("--num_epochs", type=positive_count, default=3)
    add("--num_workers", type=count)
    add("--seed", type=count, default=1)
    add("--log_interval", type=positive_count, default=10)
    add("--apex", type=boolean, nargs="?", const=True, default=False, help="Mixed precision, with a scaled rate.")
    add("--sync_bn", type=boolean, nargs="?", const=True, default=False)
    add("--backend", choices=("nccl", "gloo"), help="No effect: the device decides.")
    add("--hosts", type=_host_names, metavar="LIST", help="A JSON list, or names with commas between them.")
    add("--current_host")
    add("--num_gpus", type=count, help="The processes on each host, which batch and rate are multiplied by.")
    add("--train_dir", type=place, default=environment.get("SM_CHANNEL_TRAIN"))
    add("--valid_dir", type=place, default=environment.get("SM_CHANNEL_VALID"))
    add("--model_dir", type=place, help="The run folder, which holds best.safetensors.")
    add("--model_chkpt_dir", type=place, help="A second copy of the run, or the run folder if there is no other.")
    flags.without_effect("--print-freq", "-p", why="the script never read it; --log_interval sets the logging")
    flags.without_effect("--channels_last", why="the script never applied it; samestep chooses the memory format")
    flags.without_effect("--output_data_dir", why="the script never wrote to it")
    return flags


def translate(arguments: list[str], processes: int) -> Translation:
    flags = script_flags()
    given = flags.read(arguments)
    size = _world_size(given, processes, flags)
    config = read_source("classification").values
    folders = {"data": given.train_dir, "val_data": given.valid_dir}
    config["options"] |= {"model": given.model_name, "epoch_lines": True} | {k: v for k, v in folders.items() if v}
    config |= {"seed": given.seed, "epochs": given.num_epochs, "log": {"every": given.log_interval}}
    config |= {"batch_size": given.batch_size * size, "micro_batch_size": given.batch_size}
    config["optimizer"]["lr"] = given.lr * size
    if given.apex:
        config["precision"] = "fp16"
        config["optimizer"]["lr"] = given.lr * config["batch_size"] / _APEX_BATCH
        flags.warn(
            "--apex crashed the script. Here it does what was meant: precision fp16, at the rate "
            f"lr × global batch / {_APEX_BATCH} = {config['optimizer']['lr']:g}"
        )
    if given.sync_bn:
        config["shared_batch_norm"] = "all"
    if given.num_workers is not None:
        config["workers"] = given.num_workers
    if given.backend:
        flags.warn("--backend has no effect: samestep uses NCCL between GPUs and gloo between CPUs")
    if given.model_dir and given.model_chkpt_dir not in (None, given.model_dir):
        config["checkpoint"] = {"mirror": given.model_chkpt_dir}
    return Translation(config, given.model_dir or given.model_chkpt_dir, flags.warnings)


def _world_size(given: Namespace, processes: int, flags: Flags) -> int:
    """How many processes the script would have had. Any other number can take the same steps."""
    hosts = len(given.hosts or [""])
    if hosts > processes:
        flags.error(
            f"--hosts names {hosts} hosts, but this job has {processes} process(es), and the flag starts none. "
            "Start the command with torchrun, Slurm or SageMaker; or give --num_gpus the total in place of --hosts."
        )
    if given.current_host:
        if given.hosts and given.current_host not in given.hosts:
            flags.error(f"--current_host {given.current_host} is not among --hosts.")
        flags.warn("--current_host has no effect: the launcher gives each process its rank")
    size = processes if given.num_gpus is None else hosts * max(given.num_gpus, 1)
    if size != processes:
        flags.warn(
            f"--num_gpus gives the batch and rate of {size} process(es), and the job takes those steps on "
            f"{processes}. --nproc sets how many run on this host"
        )
    return size
