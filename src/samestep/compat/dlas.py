"""DL-Art-School's command line, and the option file that it names."""

import functools
import math
from pathlib import Path
from typing import Any

from samestep.compat import dlas_watching
from samestep.compat.dlas_data import read_dataset
from samestep.compat.dlas_file import NEEDED, Report, Section
from samestep.compat.dlas_injectors import Graph
from samestep.compat.dlas_networks import RECOMPUTED, Entry, read_network
from samestep.compat.dlas_optimizers import (
    as_function,
    is_plain_schedule,
    read_optimizer,
    read_schedule,
    read_schedule_function,
)
from samestep.compat.dlas_steps import read_step
from samestep.compat.translation import Flags, RunFacts, Translation
from samestep.compat.values import place

_EMA_INTERVAL_ON_CPU = 10


def translate(arguments: list[str], processes: int, run: RunFacts | None = None) -> Translation:
    run = run or RunFacts()
    flags = Flags("dlas", "Train a graph from a DL-Art-School option file.")
    flags.add_argument("-opt", type=Path, required=True, help="The option file")
    flags.add_argument("--launcher", choices=("none", "pytorch"), help="No effect: a launcher is noticed by itself")
    flags.without_effect("--local_rank", why="each process finds its own device.")
    given = flags.read(arguments)
    if given.launcher == "pytorch" and processes == 1:
        flags.warn("--launcher has no effect: give --nproc N, or start the command under torchrun.")
    is_first_form = run.stored is not None and not run.stored.get("options", {}).get("dlas")
    report = Report(flags.warn, is_first_form)
    file = Section.read(given.opt, report)
    config = _config(file, processes, run)
    name = file.get("name", str, NEEDED)
    file.finish()
    report.raise_problems()
    out = place(f"experiments/{name}")
    if (script := config["options"].get("dlas")) and script.get("hooks"):
        script |= {"run_folder": run.out or out, "log_every": config["log"]["every"]}
    return Translation(config, out, flags.warnings, for_run=functools.partial(translate, arguments, processes))


def _config(file: Section, processes: int, run: RunFacts) -> dict[str, Any]:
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
    graph.has_own_data = data is not None and not data.names
    for name, network in file.section("networks").sections():
        graph.networks |= read_network(name, network, file.section("path"), scale)
    options = config["options"]
    options |= {"data": data and data.folder, "dataset": data.entry if data else {}, **_lengths(train)}
    script: dict[str, Any] = {
        "start": _start(file, sizes["batch_size"]),
        "state_on_cpu": file.get("keep_optimizer_states_on_cpu", bool, False),
    }
    options |= {"networks": graph.networks, "phases": _phases(file, graph, config, script, run)}
    script["hooks"] = [name for name, network in graph.networks.items() if _is_users(network)]
    options |= file.form(dlas=script)
    dlas_watching.read_evaluation(file, graph, config, scale)
    options |= dlas_watching.read_pictures(file.section("logger"), graph)
    _finish_networks(file, config)
    return config


def _batch_sizes(loading: Section, train: Section, processes: int) -> dict[str, int]:
    """The script's batch is global already. Each process cuts its share into `mega_batch_factor` parts."""
    batch_size, parts = loading.get("batch_size", int, NEEDED, least=1), train.get("mega_batch_factor", int, 1, least=1)
    train.skip("mod_batch_factor_every", "mod_batch_factor_also_disable_checkpointing")
    if other := train.get("mod_batch_factor", int, least=1):
        parts = max(parts, other)
        train.warn("mod_batch_factor", f"cannot vary from step to step, so every batch is cut into {parts} parts.")
    return {"batch_size": batch_size, "micro_batch_size": math.ceil(batch_size / (parts * processes))}


def _machine(file: Section, processes: int) -> dict[str, Any]:
    file.skip("distortion")
    file.only("model", ["extensibletrainer"])
    if (ids := file.get("gpu_ids", list)) not in (None, list(range(processes))):
        file.warn("gpu_ids", f"has no effect: choose GPUs with CUDA_VISIBLE_DEVICES and --nproc. It lists {ids}.")
    file.without_effect("ddp_find_unused_parameters", "ddp_static_graph", why="any parameter may go unused.")
    anomaly = {"detect_anomaly": True} if file.get("anomaly_detection", bool) else {}
    benchmark = file.renamed(cudnn_benchmark="cuda_benchmarking_enabled")
    return {"precision": "fp16" if file.get("fp16", bool) else "fp32", "tf32": True, **anomaly, **benchmark}


def _saving(file: Section) -> dict[str, Any]:
    paths = file.section("path")
    paths.skip("strict_load")
    checkpoint = file.section("logger").renamed(every="save_checkpoint_freq")
    return {"checkpoint": checkpoint | ({"mirror": paths.file("alt_path")} if "alt_path" in paths else {})}


def _start(file: Section, batch_size: int) -> dict[str, Any]:
    """The script's keys name the iteration before the first."""
    paths, forced = file.section("path"), file.get("force_start_step", int, least=-1)
    step, samples = (
        file.get("start_step", int, -1, least=-1) + 1,
        file.get("training_data_encountered", int, 0, least=0),
    )
    start: dict[str, Any] = {"step": step, "samples": samples}
    if "resume_state" in paths:
        steps = file.section("steps").sections()
        start = {
            "state_file": paths.file("resume_state"),
            "models_dir": place(f"../experiments/{file.get('name', str, '')}/models"),
            "optimizers": {name: s.get("optimizer", str, "adamw") for name, s in steps if "optimizer_params" in s},
            "reset_optimizers": paths.get("optimizer_reset", bool, False),
        }
        if forced is not None:
            file.warn("force_start_step", f"wins over path.resume_state: the run goes on at iteration {forced + 1}.")
    else:
        paths.without_effect("optimizer_reset", why="there is no resume_state to drop the optimisers of.")
    if forced is not None:
        start |= {"step": forced + 1, "forced_step": forced + 1, "forced_samples": max(forced, 0) * batch_size}
    return start


def _validation_interval(train: Section, batch_size: int) -> str | None:
    in_steps, in_millions = train.get("val_freq", int, 0), train.get("val_freq_megasamples", float, 0, least=0)
    samples = round(in_millions * 1e6) or in_steps * batch_size
    return f"{samples} samples" if samples > 0 else None


def _lengths(train: Section) -> dict[str, bool]:
    train.only("sort_key", ["clip_lengths"])
    wanted = {"sort_by_length": "sort_key" in train, "trim": train.get("auto_collate", bool)}
    return {key: True for key, is_wanted in wanted.items() if is_wanted}


def _is_users(network: Entry) -> bool:
    return ".py:" in network.get("type", "")


def _is_set(section: str, run: RunFacts) -> bool:
    """Whether --set changes these settings, which must then be the ones in use. A run keeps what it began with."""
    script = (run.stored or {}).get("options", {}).get("dlas") or {}
    is_changed = any(section in key.split(".")[:3] and not key.startswith("options.") for key in run.set_keys)
    return not script.get(f"{section}s") and (is_changed or (section == "optimizer" and "sharding" in run.set_keys))


def _phases(
    file: Section, graph: Graph, config: dict[str, Any], script: dict[str, Any], run: RunFacts
) -> dict[str, Entry]:
    """Also adds their optimisers and schedules: to `config` where its settings can state them, or else to `script`."""
    phases, settings, train = {}, {}, file.section("train")
    train.only("clear_state", [False], "A restart keeps the optimiser's state. Remove the key.")
    script |= {"optimizers": {}, "schedules": {}}
    for name, step in file.section("steps").sections():
        phases[name] = read_step(step, graph)
        if "losses" not in step:
            step.skip("optimizer")
            step.section("optimizer_params").rest()
            continue
        settings[name] = own = {"optimizer": (optimizer := read_optimizer(step, train))}
        config |= {"sharding": "optimizer"} if step.get("optimizer") == "adamw_zero" else {}
        is_progressive = train.get("default_lr_scheme") == "ProgressiveMultiStepLR"
        if file.report.is_first_form or is_plain_schedule(train) or (_is_set("schedule", run) and not is_progressive):
            own["schedule"] = read_schedule(train, optimizer["lr"])
            if not (file.report.is_first_form or is_plain_schedule(train)):
                file.report.warn("--set schedule needs samestep's own schedule, whose rates differ from the script's.")
        else:
            script["schedules"][name] = schedule = read_schedule_function(train, optimizer["lr"])
            optimizer["lr"] = schedule["lr"] = optimizer["lr"] or schedule.get("force_lr", 0)  # rates are shares of it
        networks = [graph.networks.get(network, {}) for network in phases[name].get("trains", ())]
        is_needed = optimizer["name"] == "mu_adamw" or "groups" in optimizer or is_progressive or script["state_on_cpu"]
        if _takes_function(step, networks, is_needed, run):
            script["optimizers"][name], own["optimizer"] = as_function(optimizer)
        settings[name] = {key: value for key, value in own.items() if value}
    if not settings:
        file.problem("steps", "there must be a step with losses.")
    config |= next(iter(settings.values())) if len(settings) == 1 else {"phases": settings}
    return phases


def _takes_function(step: Section, networks: list[Entry], is_needed: bool, run: RunFacts) -> bool:
    kind = step.get("optimizer")
    if kind in ("lamb", "adamw_zero") or step.report.is_first_form:
        if is_needed:
            what = "param_groups, ProgressiveMultiStepLR and keep_optimizer_states_on_cpu"
            step.problem("optimizer", f"{what} need a new run with adamw, adam, mu_adamw, sgd or lars.")
        return False
    # The settings spare every vector its decay and no embedding. That is right for most built-in networks.
    is_better = kind == "lars" or any(_is_users(n) or n.get("type") == "music_quantizer" for n in networks)
    if is_better and not is_needed and _is_set("optimizer", run):
        what = "is LARS without the script's clipping" if kind == "lars" else "decays embeddings and no vector"
        step.warn("optimizer", f"is samestep's own because of --set, which {what}. Change the file instead.")
        return False
    return is_needed or is_better


def _finish_networks(file: Section, config: dict[str, Any]) -> None:
    options, recomputes = config["options"], file.get("checkpointing_enabled", bool)
    if any(network.get("type") == "timm_backbone" for network in options["networks"].values()):
        if options["dataset"].get("normalize") != "imagenet" and options["dataset"].get("type") == "dlas_views":
            file.warn("datasets.train.normalize", "is not set, but the ResNet here always takes ImageNet's scaling.")
        for key in ("dataset", "val_dataset"):  # it scales its own input
            options.get(key, {}).pop("normalize", None)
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
