"""DL-Art-School's evaluation, pictures and log sinks."""

from typing import Any

from samestep.compat.dlas_data import Data, read_dataset
from samestep.compat.dlas_file import NEEDED, Section
from samestep.compat.dlas_injectors import Graph, read_sampler
from samestep.compat.dlas_steps import read_injectors

_NO_FID = (
    "gives a Fréchet distance on ResNet-18 features. For FID, add --set options.evaluators.NAME.features=inception "
    "--set options.evaluators.NAME.weights=FILE."
)


def read_evaluation(file: Section, graph: Graph, config: dict[str, Any], scale: int) -> None:
    """Adds the validation set, the evaluators and their injectors to `config`."""
    given, loading, options = file.section("eval"), file.section("datasets").section("val"), config["options"]
    loading.without_effect("n_workers", why="validation is read by the training set's workers.")
    config["eval"]["batch_size"] = loading.get("batch_size", int, 1, least=1)
    val = read_dataset(loading, scale) if loading else None
    pure, output = given.get("pure", bool, False), given.names("output_state")
    if injectors := read_injectors(given.section("injectors"), graph):
        _leave_evaluation_to(injectors, options["phases"], given, pure)
    evaluators: dict[str, Any] = {}
    if output and val is not None and val.entry["type"] in ("image_pairs", "dlas_images") and _is_plain(val):
        evaluators["scores"] = {"type": "psnr_ssim", "in": [output[0], "hq"], "border": val.entry["scale"]}
        config["eval"] |= {"monitor": "psnr", "mode": "max"}
    elif output:
        given.warn("output_state", "has no effect: it is scored only on a validation set of images in [0, 1].")
    for name, evaluator in given.section("evaluators").sections():
        evaluator.skip("for")
        if (kind := evaluator.get("type", str, NEEDED)) == "mel":  # the training losses, on a set of its own
            val, pure = _own_set(evaluator, scale, val), True
            config["eval"]["batch_size"] = evaluator.get("batch_size", int, 1, least=1)
        elif code := evaluator.own_code("type"):
            val = _own_set(evaluator, scale, val) if "dataset" in evaluator else val
            config["eval"] |= evaluator.renamed(batch_size="batch_size")
            evaluators[name] = {"type": code, **evaluator.rest()}
        elif kind != "sr_diffusion_fid":
            evaluator.rest()
            evaluator.warn("type", f"'{kind}' has no counterpart, and is left out. Your own is type: file.py:Name.")
        else:
            evaluator.warn("type", _NO_FID)
            val = _own_set(evaluator, scale, val)
            config["eval"]["batch_size"] = evaluator.get("batch_size", int, 1, least=1)
            sampler = evaluator.section("diffusion_params")
            sampler.skip("type")
            injectors[name] = read_sampler(sampler, graph) | {"out": f"{name}_sample"}
            evaluators[name] = {"type": "frechet", "features": "resnet18.a1_in1k", "in": ["hq", f"{name}_sample"]}
    if injectors:
        phase = "evaluation"
        while phase in options["phases"]:
            phase += "_"
        options["phases"][phase] = {"injectors": {n: entry | {"only": "eval"} for n, entry in injectors.items()}}
    if val is not None:
        # Every key is stated, or the validation set would inherit the training set's.
        unset = dict.fromkeys(options["dataset"] if options["dataset"].get("type") == val.entry["type"] else ())
        options |= {"val_data": val.folder, "val_dataset": unset | val.entry, "evaluators": evaluators}
        options["val_losses"] = pure or not evaluators


def _is_plain(images: Data) -> bool:
    return not (images.entry.get("signed") or images.entry.get("normalize"))


def _leave_evaluation_to(injectors: dict[str, Any], phases: dict[str, Any], given: Section, pure: bool) -> None:
    """The script runs these in place of the steps, unless the evaluation is pure."""
    if pure:
        given.warn("injectors", "has no effect: pure evaluation runs the training steps.")
        injectors.clear()
        return
    for phase in phases.values():
        for entry in (*phase["injectors"].values(), *phase.get("losses", {}).values()):
            entry.setdefault("only", "train")


def _own_set(evaluator: Section, scale: int, val: Data | None) -> Data | None:
    own = read_dataset(evaluator.section("dataset"), scale)
    if own and val and own != val:
        evaluator.problem("dataset", "a second validation set of its own has no counterpart. Keep one of the two.")
    return val or own


def read_pictures(logger: Section, graph: Graph) -> dict[str, Any]:
    look: dict[str, Any] = {"type": "image"} | logger.renamed(frames="recurrent_visual_indices")
    for key, shown in (("reverse_n1_to_1", [-1, 1]), ("reverse_imagenet_norm", "imagenet")):
        look |= {"range": shown} if logger.get(key, bool) else {}
    look = {"type": "mel"} if logger.get("is_mel_spectrogram", bool) else look
    names = logger.names("visuals")
    known = [name for name in names if name in graph.names and name not in graph.folded]
    if absent := [name for name in names if name not in known]:
        logger.warn("visuals", f"names what nothing here produces, which is left out: {', '.join(absent)}.")
    every = logger.get("visual_debug_rate", int, least=1)
    if not known:  # a network's visual_dbg still draws at this rate
        return {"pictures_every": every} if names and every else {}
    return {"pictures": {name: dict(look) for name in known}, "pictures_every": every}


def read_log(file: Section) -> dict[str, Any]:
    log: dict[str, Any] = {"every": file.section("logger").get("print_freq", int, 10, least=1)}
    if file.get("use_tb_logger", bool):
        log["tensorboard"] = True
    names = file.renamed(project="wandb_project_name", name="wandb_run_name")
    in_steps = file.get("wandb_progress_use_raw_steps", bool)
    if file.get("wandb", bool):
        log |= {"wandb": names or True, "axis": "steps" if in_steps else "samples"}
    return log
