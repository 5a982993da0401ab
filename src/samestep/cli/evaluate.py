"""`samestep eval`."""

import copy
import json
import logging
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.checkpoint import store
from samestep.cli.train import Arguments, TrainCommand, read_command
from samestep.config.draft import Draft, read_source
from samestep.config.schema import Config
from samestep.errors import FINISHED, InputError
from samestep.fileio.json_lines import strict
from samestep.runs import outputs
from samestep.runs.saved_run import SavedRun

if TYPE_CHECKING:
    from samestep.engine.run import RunSpec
    from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_OF_THE_MACHINE = ("workers", "device", "cache")


def read_run_config(run: SavedRun, overrides: list[str], earlier: dict[str, Any] | None = None) -> tuple[Draft, Config]:
    """`earlier` holds the settings, where they were other than they are now."""
    if "recipe" not in run.config and not any(override.startswith("recipe=") for override in overrides):
        raise InputError(
            f"The run in {run.name} was made from Python, so its config.yaml names no recipe that builds the task. "
            "Add a line such as 'recipe: my_task.py:build' there, or use Trainer.evaluate() and samestep.load_weights."
        )
    draft = read_source(str(run.folder.config))
    if earlier is not None:
        draft.values = copy.deepcopy(earlier)
    for key in _OF_THE_MACHINE:
        draft.values.pop(key, None)
    for assignment in overrides:
        draft.override(assignment)
    return draft, read_command(draft)


@dataclass(frozen=True)
class EvalCommand(TrainCommand):
    run: SavedRun = field(kw_only=True)
    which: str = field(kw_only=True)
    table: Path | None = field(kw_only=True)

    def perform(self, spec: "RunSpec", world: "World") -> int:
        from samestep.checkpoint.reader import CheckpointReader
        from samestep.engine.as_begun import as_begun
        from samestep.engine.session import Session
        from samestep.engine.stored import Stored
        from samestep.job import validation_sets
        from samestep.runs.sample_results import SampleResults

        with world.together():
            found = self._find_files() if world.is_first else ({}, 0, 0)
            if not validation_sets(spec.job):
                raise InputError("The run has no validation set. If its recipe takes one, give it as --data DIR.")
        files, step, total_steps = world.broadcast(found)
        self.run.note_other_metadata(spec.job.metadata)
        reader = CheckpointReader(world, files, source=0)
        state = reader.read(store.STATE) or {}
        stored = Stored(reader, step, state.get("total_steps", total_steps), self.which == "ema", state)
        spec = as_begun(spec, stored, world)
        # The chosen weights take the live ones' place.
        changes = {"eval": spec.config.eval.model_copy(update={"weights": "live"})}
        config = spec.config.model_copy(update=changes | ({} if store.EMA in files else {"ema": None}))
        results = SampleResults(spec.job) if self.table else None
        evaluation = Session(
            replace(spec, job=replace(spec.job, train=None), config=config, is_last_use=True), world
        ).evaluate(stored)
        for sample in evaluation.bad_samples:
            logger.warning("Skipped %s", sample)
        if world.is_first:
            print(json.dumps(strict({"step": step, **evaluation.values}), indent=2), file=sys.__stdout__, flush=True)
        with world.together():
            if world.is_first and results and self.table:
                _write_table(self.table, results.rows(evaluation))
        return FINISHED

    def _find_files(self) -> tuple[dict[str, Path], int, int]:
        """Only now, as a live run may have pruned a checkpoint while the job was built."""
        run = SavedRun(self.run.name)
        weights, average = run.weights(self.which), run.find_weights("ema")
        logger.info("Evaluating %s.", weights)
        files = {store.MODEL: weights.file} | ({store.EMA: average.file} if average else {})
        files |= {store.STATE: run.checkpoint.folder / store.STATE} if run.checkpoint else {}
        return files, weights.step or 0, run.summary.get("total_steps", 0)

    def record_death(self, verdict: str) -> None:
        """The run is not this command's to change."""


def _write_table(file: Path, rows: list[dict[str, Any]]) -> None:
    text = outputs.as_json(rows) if file.suffix.lower() == ".json" else outputs.as_csv(rows)
    outputs.write_file(file, text.encode("utf-8" if text.isascii() else "utf-8-sig"))  # the mark tells Excel
    logger.info("Wrote %s", file)


def _check_table(file: Path, run: SavedRun, draft: Draft, overwrite: bool) -> None:
    if file.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"--out: the name {file.name} does not tell the format. End it with .csv or .json.")
    options = (draft.values.get("options") or {}).items()
    inputs = [
        draft.absolute(("options", key), value)
        for key, value in options
        if key.endswith("data") and isinstance(value, str)
    ]
    if run.folder.holds(file) or file.resolve() in map(Path.resolve, inputs):
        raise InputError(f"{file} would replace a part of the run {run.name}, or its data. Choose another --out.")
    if not overwrite:
        outputs.refuse_to_overwrite([file])


def evaluate(
    run: SavedRun,
    overrides: list[str],
    which: str | None,
    data: str | None,
    nproc: int | None,
    table: Path | None = None,
    overwrite: bool = False,
) -> int:
    if data:
        option = "val_data" if "val_data" in run.config.get("options", {}) else "data"
        overrides = [f"options.{option}={Path(data).expanduser().absolute()}", *overrides]
    draft, config = read_run_config(run, ["eval.max_batches=null", *overrides])
    if table is not None:
        _check_table(table, run, draft, overwrite)
    weights = run.weights(which or ("ema" if config.eval.weights == "ema" else "last"))
    arguments = Arguments(None, [], str(run.folder.path), nproc, started=time.monotonic())
    return EvalCommand(draft, config, arguments, run=run, which=weights.which, table=table).start()
