"""DL-Art-School's command line, and the option file that it names."""

import math
from pathlib import Path
from typing import Any

from samestep.compat import dlas_watching
from samestep.compat.dlas_data import read_dataset
from samestep.compat.dlas_file import NEEDED, Report, Section
from samestep.compat.dlas_injectors import Graph
from samestep.compat.dlas_networks import RECOMPUTED, Entry, read_network
from samestep.compat.dlas_optimizers import read_optimizer, read_schedule
from samestep.compat.dlas_steps import read_step
from samestep.compat.translation import Flags, Translation
from samestep.compat.values import place

_EMA_INTERVAL_ON_CPU = 10


def translate(arguments: list[str], processes: int) -> Translation:
    flags = Flags("dlas", "Train a graph from a DL-Art-School option file.")
    flags.add_argument("-opt", type=Path, required=True, help="The option file")
    flags.add_argument("--launcher", choices=("none", "pytorch"), help="No effect: a launcher is noticed by itself")
    flags.without_effect("--local_rank", why="each process finds its own device.")
    given = flags.read(arguments)
    if given.launcher == "pytorch" and processes == 1:
        flags.warn("--launcher has no effect: give --nproc N, or start the command under torchrun.")
    report = Report(flags.warn)
    file = Section.read(given.opt, report)
    config = _config(file, processes)
    name = file.get("name", str, NEEDED)
    file.finish()
    report.raise_problems()
    return Translation(config, place(f"experiments/{name}"), flags.warnings)


def _config(file: Section, processes: int) -> dict[str, Any]:
    train, loading = file.section("train"), file.section("datasets").section("train")
    scale, sizes = file.get("scale", int, 1, least=1), _batch_sizes(loading, train, processes)
    config: dict[str, Any] = {"recipe": "graph", "options": {}, "steps": train.get("niter", int, NEEDED, least=1)}
    config |= sizes | train.renamed(seed="manual_seed") | loading.renamed(workers="n_workers")
    config |= _machine(file, processes) | _saving(file) | {"log": dlas_watching.read_log(file)}
    config["eval"] = {"every": _validation_interval(train, sizes["batch_size"])}
    if train.get("ema_enabled", bool, True):
        on_cpu = {"device": "cpu", "every": _EMA_INTERVAL_ON_CPU} if train.get("ema_on_cpu", bool) else {}
        config["ema"] = {"decay": train.get("ema_rate", float, 0.999), **on_cpu}
    train.skip("ema_rate", "ema_on_cpu")

    data = read_dataset(loading, scale)
    graph = Graph({}, set(data.names if data else ()), sizes["micro_batch_size"] * processes < sizes["batch_size"])
    for name, network in file.section("networks").sections():
        graph.networks |= read_network(name, network, file.section("path"), scale)
    options = config["options"]
    options |= {"data": data and data.folder, "dataset": data.entry if data else {}, **_lengths(train)}
    options |= {"networks": graph.networks, "phases": _phases(file, graph, config)}
    dlas_watching.read_evaluation(file, graph, config, scale)
    options |= dlas_watching.read_pictures(file.section("logger"), graph)
    _finish_networks(file, config)
    return config


def _batch_sizes(loading: Section, train: Section, processes: int) -> dict[str, int]:
    """The script's batch is global already. Each process cuts its share into `mega_batch_factor` parts."""
    batch_size, parts = loading.get("batch_size", int, NEEDED, least=1), train.get("mega_batch_factor", int, 1, least=1)
    train.skip("mod_batch_factor_every")
    if other := train.get("mod_batch_factor", int, least=1):
        parts = max(parts, other)
        train.warn("mod_batch_factor", f"cannot vary from step to step, so every batch is cut into {parts} parts.")
    return {"batch_size": batch_size, "micro_batch_size": math.ceil(batch_size / (parts * processes))}


def _machine(file: Section, processes: int) -> dict[str, Any]:
    file.skip("distortion")
    file.only("model", ["extensibletrainer"])
    if (ids := file.get("gpu_ids", list)) not in (None, list(range(processes))):
        file.warn("gpu_ids", f"has no effect: choose GPUs with CUDA_VISIBLE_DEVICES and --nproc. It lists {ids}.")
    file.without_effect("cuda_benchmarking_enabled", why="kernels are chosen by samestep.")
    file.without_effect("ddp_find_unused_parameters", "ddp_static_graph", why="any parameter may go unused.")
    file.only("anomaly_detection", [False], "A loss that is not finite is named in events.jsonl. Remove the key.")
    file.only("keep_optimizer_states_on_cpu", [False], "With several GPUs, --set sharding=optimizer saves memory.")
    return {"precision": "fp16" if file.get("fp16", bool) else "fp32", "tf32": True}


def _saving(file: Section) -> dict[str, Any]:
    paths = file.section("path")
    from_weights = "Give its weights as path.pretrain_model_NAME, and shorten the run and its schedule to suit."
    for key in ("start_step", "force_start_step"):
        file.only(key, [-1, 0], f"A new run begins at step 0. {from_weights}")
    file.without_effect("training_data_encountered", why="a new run counts its samples from 0.")
    paths.only(
        "resume_state", [], f"The same command resumes a samestep run. The script's state is a pickle. {from_weights}"
    )
    paths.without_effect("optimizer_reset", why="to drop a run's optimiser, use samestep train --reset-optimizer.")
    paths.skip("strict_load")
    checkpoint = file.section("logger").renamed(every="save_checkpoint_freq")
    return {"checkpoint": checkpoint | ({"mirror": paths.file("alt_path")} if "alt_path" in paths else {})}


def _validation_interval(train: Section, batch_size: int) -> str | None:
    in_steps, in_millions = train.get("val_freq", int, 0), train.get("val_freq_megasamples", float, 0, least=0)
    samples = round(in_millions * 1e6) or in_steps * batch_size
    return f"{samples} samples" if samples > 0 else None


def _lengths(train: Section) -> dict[str, bool]:
    train.only("sort_key", ["clip_lengths"])
    wanted = {"sort_by_length": "sort_key" in train, "trim": train.get("auto_collate", bool)}
    return {key: True for key, is_wanted in wanted.items() if is_wanted}


def _phases(file: Section, graph: Graph, config: dict[str, Any]) -> dict[str, Entry]:
    """Also adds their optimisers and schedules to `config`."""
    phases, settings, train = {}, {}, file.section("train")
    for name, step in file.section("steps").sections():
        phases[name] = read_step(step, graph)
        if "losses" in step:
            optimizer = read_optimizer(step, train)
            settings[name] = {"optimizer": optimizer, "schedule": read_schedule(train, optimizer["lr"])}
            config |= {"sharding": "optimizer"} if step.get("optimizer") == "adamw_zero" else {}
        else:
            step.skip("optimizer")
            step.section("optimizer_params").rest()
    if not settings:
        file.problem("steps", "there must be a step with losses.")
    config |= next(iter(settings.values())) if len(settings) == 1 else {"phases": settings}
    return phases


def _finish_networks(file: Section, config: dict[str, Any]) -> None:
    options, recomputes = config["options"], file.get("checkpointing_enabled", bool)
    trained = [name for phase in options["phases"].values() for name in phase.get("trains", ())]
    for name, network in options["networks"].items():
        kind = network.get("type", "")
        if name in trained:
            patterns = [f"{name}.{pattern}" for pattern in RECOMPUTED.get(kind, ()) if recomputes]
            config["activation_checkpointing"] = config.get("activation_checkpointing", []) + patterns
            options |= {"predict": {"type": "upscale", "network": name}} if kind == "rrdb" else {}
        elif name in file.section("networks"):  # the script gives it no optimiser
            network |= {"frozen": True, "after": None}
    if recomputes and not config.get("activation_checkpointing"):
        file.warn("checkpointing_enabled", "has no effect on these networks: use --set activation_checkpointing=[...].")
