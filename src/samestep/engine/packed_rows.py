"""Keeping the documents of a packed row apart in transformers' models.

They find the documents by `position_ids`, but only without an `attention_mask` and without a key-value cache, which is
on by default. Some architectures never do. All of these fail in silence.
"""

import contextlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from samestep.data.indexed import contains
from samestep.data.packed import Packed
from samestep.engine.trial import Trial
from samestep.errors import InputError
from samestep.job import Job, validation_sets
from samestep.modes import evaluation_mode

logger = logging.getLogger(__name__)


class _Called(BaseException):
    """Ends the trial at the first call of a model."""


def turn_off_caches(job: Job) -> list[Any]:
    """Returns transformers' models, if the job has packed rows."""
    library = sys.modules.get("transformers.modeling_utils")
    tests = job.test.values() if isinstance(job.test, Mapping) else [job.test]
    sets = (job.train, *validation_sets(job).values(), *tests)
    if library is None or not any(contains(data, Packed) for data in sets):
        return []
    models = [module for module in job.task.modules() if isinstance(module, library.PreTrainedModel)]
    for model in models:
        if getattr(model.config, "use_cache", False):
            model.config.use_cache = False  # `generate` has a setting of its own
    return models


def keep_documents_apart(job: Job, trial: Trial, *, is_first_start: bool) -> None:
    models = turn_off_caches(job)
    if is_first_start and models and contains(job.train, Packed):
        with evaluation_mode(job.task):
            if (call := _first_call(models, trial)) is not None:
                _check(*call, trial)


def _first_call(models: list[Any], trial: Trial) -> tuple[nn.Module, dict[str, Any]] | None:
    """Of a model that is given tokens."""

    def note(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if model.main_input_name == "input_ids":
            raise _Called(model, kwargs)

    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(model.register_forward_pre_hook(note, with_kwargs=True))
        try:
            trial.forward(trial.phases, trial.batches.read(0, 0), 0, 0)
        except _Called as called:
            return called.args[0], called.args[1]
        except Exception as error:  # the loss may need `before_step`; a real fault shows in the first step
            logger.debug("The trial of packed rows has failed: %s", error)
    return None


def _check(model: nn.Module, given: dict[str, Any], trial: Trial) -> None:
    name, mask, positions = type(model).__name__, given.get("attention_mask"), given.get("position_ids")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
        return  # the task says itself who attends to whom
    if positions is None:
        logger.warning("%s is given packed rows without their position_ids, so it attends across documents.", name)
        return
    try:
        with torch.no_grad(), trial.autocast():
            if not _attends_across(model, given):
                return
    except Exception as error:
        if mask is None and not given.get("use_cache"):
            logger.warning("Cannot try whether %s keeps the documents of a packed row apart: %s", name, error)
            return
    if mask is not None or given.get("use_cache"):
        fix = "Call it without an attention_mask, and without use_cache=True."
    elif "flash" in str(getattr(model.config, "_attn_implementation", "")):
        fix = "Flash attention keeps them apart only in a single row: set micro_batch_size=1 and eval.batch_size=1."
    else:
        fix = "This architecture does not find them by position_ids. Use padded batches, with sort_window."
    raise InputError(f"{name} would attend from one document of a packed row to another. {fix}")


def _attends_across(model: nn.Module, given: dict[str, Any]) -> bool:
    """Whether the outputs for a second document change with the tokens of the first."""
    positions = given["position_ids"]
    ids = torch.arange(1, 9, device=next(model.parameters()).device).repeat(min(len(positions), 2), 1)
    others = {key: given[key] for key in ("use_cache",) if key in given} | {"position_ids": (ids - 1) % 4}
    others |= {} if given.get("attention_mask") is None else {"attention_mask": torch.ones_like(ids)}
    first, second = (model(input_ids=each, **others)[0][:, 4:] for each in (ids, torch.where(ids > 4, ids, ids + 4)))
    tolerance = 1e-2 if first.itemsize == 2 else 1e-4  # the rounding of a mixture of experts depends on all tokens
    return bool((first.float() - second.float()).norm() > tolerance * first.float().norm())
