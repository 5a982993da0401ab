"""`samestep predict` and `samestep export`."""

import contextlib
import importlib
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.cli.evaluate import read_run_config
from samestep.cli.job import call_recipe
from samestep.config.draft import Draft
from samestep.config.presets import recipe_names
from samestep.config.recipe import check_options, import_file, import_module
from samestep.errors import BAD_INPUT, FINISHED, InputError, abridge
from samestep.job import Job
from samestep.logs.console import show_messages
from samestep.parallel.devices import choose_device
from samestep.processes import RankInfo
from samestep.randomness import seed_for_build
from samestep.runs import export_formats, outputs
from samestep.runs.own_task import OwnTask
from samestep.runs.prediction import Prediction, find_inputs
from samestep.runs.saved_run import SavedRun
from samestep.runs.whole_weights import whole_weights
from samestep.serving import Exports, Predictor, SavedModel

logger = logging.getLogger(__name__)

_ENDINGS = {"safetensors": ".safetensors", "pth": ".pth", "onnx": ".onnx", "folder": ""}
_FORMATS = {".safetensors": "safetensors", ".pth": "pth", ".pt": "pth", ".onnx": "onnx"}
_MODEL_FILES = ("adapter_config.json", "adapter_model.*", "model*.safetensors*", "pytorch_model*.bin*")
_RETURNS = {"predictor": Predictor, "exports": Exports}


class _Served:
    """A run's model, with its recipe's ways to use it."""

    def __init__(self, run: SavedRun, which: str | None, device: str) -> None:
        self.run, chosen = run, run.weights(which)
        show_messages(True)
        logger.info("%s: using %s.", run.name, chosen)
        options = run.config.get("options", {})
        weights = whole_weights(chosen.file, run, self._build)
        self.model = SavedModel(options, run.metadata, weights, choose_device(RankInfo(), device))
        self._own = _import_serving(run)
        self._ways: Any = OwnTask(self._build, run, chosen.step or 0)
        if (recipe := run.config.get("recipe")) in recipe_names():
            self._ways = importlib.import_module(f"samestep.recipes.{recipe}.serving")

    def _build(self) -> Job:
        return call_recipe(*read_run_config(self.run, []))[0]

    def call(self, name: str, assignments: Sequence[str], model: SavedModel | None = None) -> Any:
        function: Callable[..., Any] = getattr(self._own, name, None) or getattr(self._ways, name)
        draft = Draft({}, "command line")
        for assignment in assignments:
            draft.override(f"options.{assignment}")
        try:
            arguments, _ = check_options(function, draft, skip=1)
        except InputError as error:
            raise InputError(str(error).replace("options.", "")) from None
        seed_for_build(self.run.config.get("seed", 0))
        made = function(model or self.model, **arguments)
        if not isinstance(made, _RETURNS[name]):
            wanted = f"samestep.serving.{_RETURNS[name].__name__}"
            raise InputError(f"serving: the function {name} must return a {wanted}, not {type(made).__name__}.")
        return made


def _import_serving(run: SavedRun) -> Any:
    """The module that the setting `serving` names, if it does."""
    if not (name := run.config.get("serving")):
        return None
    if name.endswith(".py"):
        file = (run.folder.path / Path(name).expanduser()).resolve()
        module = import_file(file) if file.is_file() else None
    else:
        sys.path.append(str(Path.cwd()))
        module = import_module(name)
    if module is None:
        raise InputError(f"{run.folder.config}: serving: {name} is neither a file nor an installed module.")
    if not any(callable(getattr(module, function, None)) for function in _RETURNS):
        raise InputError(f"serving: {name} has neither a function predictor(model) nor exports(model).")
    return module


def _is_assignment(word: str) -> bool:
    return re.match(r"[A-Za-z_][\w.]*=", word) is not None and not os.path.exists(word)  # noqa: PTH110 (never raises)


def _refuse_to_replace(run: SavedRun, file: Path) -> None:
    if run.folder.holds(file):
        raise InputError(f"{file} would replace a part of the run {run.name}. Choose another --out.")


def predict(
    run: SavedRun,
    words: list[str],
    out: Path | None,
    table: str | None,
    which: str | None,
    device: str,
    overwrite: bool,
) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the table
        predictor: Predictor = _Served(run, which, device).call("predictor", list(filter(_is_assignment, words)))
        inputs = find_inputs(predictor, [word for word in words if not _is_assignment(word)])
        file = None if predictor.writes_files or out is None else out
        table = table or ("json" if file is not None and file.suffix.lower() == ".json" else "csv")
        if file is not None and (file.is_dir() or not file.suffix):
            file /= f"predictions.{table}"
        prediction = Prediction(predictor, inputs, out or run.folder.path / "predictions", overwrite)
        if file is not None:
            _refuse_to_replace(run, file)
            prediction.check_free(file)
        rows = prediction.rows()
        for path in prediction.finish():
            logger.info("Wrote %s", path)
    text = outputs.as_json(rows) if table == "json" else outputs.as_csv(rows)
    if file is not None:
        outputs.write_file(file, text.encode("utf-8" if text.isascii() else "utf-8-sig"))  # the mark tells Excel
    sys.stdout.write(text if file is None else f"{file}\n")
    if prediction.failures:
        logger.warning("%d of the %d inputs could not be read.", prediction.failures, len(inputs))
    return BAD_INPUT if prediction.failures else FINISHED


def export(
    run: SavedRun,
    assignments: list[str],
    out: Path | None,
    kind: str | None,
    which: str | None,
    blend: tuple[SavedRun, float] | None,
    overwrite: bool,
) -> Path:
    if kind is None and out is not None and out.suffix == ".tar" and run.config.get("recipe") == "forecasting":
        kind, assignments = "pth", ["layout=checkpoint", *assignments]  # what SIMPL's programs load
    if kind is None and out is not None and out.suffix not in _FORMATS:
        raise InputError(f"--out: the name {out.name} does not tell the format. Add --format {', '.join(_ENDINGS)}.")
    kind = kind or (_FORMATS[out.suffix] if out else "safetensors")
    out = out or run.folder.path / "export" / f"model{_ENDINGS[kind]}"
    for source in (run, blend[0]) if blend else (run,):
        _refuse_to_replace(source, out / "model.safetensors" if kind == "folder" else out)
    if kind != "folder" and not overwrite:
        outputs.refuse_to_overwrite([out])
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        served = _Served(run, which, "cpu")
        exports = served.call("exports", assignments)
        if blend is not None:
            exports = _blended(served, exports, _Served(blend[0], which, "cpu"), blend[1], assignments)
        contents = _contents(exports, kind, out, run, stack)
        if not overwrite:
            outputs.refuse_to_overwrite(contents)
        for path, content in contents.items():
            (outputs.move_file if isinstance(content, Path) else outputs.write_file)(path, content)
    return out


def _blended(first: _Served, own: Exports, second: _Served, alpha: float, assignments: list[str]) -> Exports:
    if first.run.metadata.get("classes") != second.run.metadata.get("classes"):
        raise InputError("--blend: the runs have different classes, so their outputs mean different things.")
    weights = export_formats.blend(first.model.weights, second.model.weights, alpha)
    blended: Exports = first.call("exports", assignments, replace(first.model, weights=weights))
    export_formats.check_blendable(
        own.state_dict, second.call("exports", assignments).state_dict, blended.state_dict, alpha
    )
    return blended


def _contents(exports: Exports, kind: str, out: Path, run: SavedRun, stack: contextlib.ExitStack) -> dict[Path, Any]:
    """Each file's content, or the path where it waits until the `stack` is closed."""
    if kind == "safetensors":
        return {out: export_formats.as_safetensors(exports.state_dict, run.metadata)}
    if kind == "pth":
        return {out: export_formats.as_pth(exports.state_dict)}
    if kind == "onnx" and exports.traceable is not None:
        network, scratch = exports.traceable(), stack.enter_context(outputs.scratch_folder(out.parent))
        export_formats.save_onnx(network, scratch / out.name)
        return {out.parent / file.name: file for file in sorted(scratch.iterdir(), reverse=True)}  # its data first
    if kind == "folder" and exports.folder is not None:
        return {out / name: content for name, content in exports.folder().items()}
    if kind == "folder" and exports.save_folder is not None:
        exports.save_folder(scratch := stack.enter_context(outputs.scratch_folder(out)))
        contents = {out / file.relative_to(scratch): file for file in sorted(scratch.rglob("*")) if file.is_file()}
        if stale := sorted({file.name for name in _MODEL_FILES for file in out.glob(name) if file not in contents}):
            raise InputError(
                f"{out} holds files of another model, which could be loaded in place of this one: {abridge(stale, 3)}. "
                "Choose another --out, or remove them."
            )
        return contents
    raise InputError(
        f"--format: the recipe {run.config.get('recipe')} has no export as {kind}. Use safetensors or pth."
    )
