"""Evaluating any of a run's weight files as training would have."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.checkpoint import store
from samestep.engine.assembly import build_state
from samestep.engine.checks import check_ranks_match
from samestep.engine.evaluation import Evaluator
from samestep.engine.kernels import kernel_settings
from samestep.engine.session import Plan
from samestep.engine.setup import make_setup
from samestep.engine.stored_run import StoredRun
from samestep.errors import InputError
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_WITHOUT_CHECKPOINT: dict[str, Any] = {
    "trainable": {},
    "training": {},
    "unsaved_buffers": {},
    "unsaved_ema_buffers": {},
}


def evaluate_files(
    plan: Plan, world: World, files: dict[str, Path], step: int, total_steps: int, *, are_averaged: bool
) -> dict[str, Any]:
    """A collective. `files` holds the parts of a checkpoint that there are; rank 0 reads them."""
    with world.together():
        if not plan.job._val_sets:
            raise InputError("The run has no validation set. If its recipe takes one, give it as --data DIR.")
    config = plan.config.resolved()
    live = config.eval.model_copy(update={"weights": "live"})  # the chosen weights take the live ones' place
    changes = {"sharding": "none", "init_from": None, "eval": live, "ema": config.ema if store.EMA in files else None}
    setup = make_setup(replace(plan.job, train=None), config.model_copy(update=changes), world, plan.split)
    check_ranks_match(setup)
    stored = StoredRun(world, files, source=0)
    stored.state = _WITHOUT_CHECKPOINT | stored.state | {"progress": {"step": step}}
    if are_averaged:
        stored.state["unsaved_buffers"] = stored.state["unsaved_ema_buffers"]
    setup = replace(setup, size=replace(setup.size, total_steps=stored.state.get("total_steps", total_steps)))
    with kernel_settings(setup.threads, setup.config, world.device):
        evaluation = Evaluator(build_state(setup, stored, changed=set(), reset_optimizer=False)).run()
    assert evaluation is not None
    for sample in evaluation.bad_samples:
        logger.warning("Skipped %s", sample)
    return evaluation.values
