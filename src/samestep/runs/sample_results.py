"""Each validation sample's result, as the rows of a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from samestep.engine.evaluation.evaluator import Evaluation
from samestep.errors import InputError
from samestep.job import Job, validation_sets
from samestep.recipes.common.review import Review
from samestep.results import Collect, Mean

_KEPT = "samestep: each sample's "


class SampleResults:
    """Make it before the evaluation. A recipe with a review has rows of its own; any other task is listened to."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._columns: list[dict[str, list[Any]]] = []
        if not isinstance(job.observer, Review):
            self._evaluate, self._summarize = job.task.evaluate, job.task.summarize
            vars(job.task).update(evaluate=self._evaluate_and_keep, summarize=self._take_and_summarize)

    def _evaluate_and_keep(self, batch: Any) -> Any:
        if not isinstance(results := self._evaluate(batch), Mapping):
            return results
        return {**results, **{f"{_KEPT}{name}": Collect(_values(result)) for name, result in results.items()}}

    def _take_and_summarize(self, totals: dict[str, Any]) -> Any:
        kept = [name for name in totals if str(name).startswith(_KEPT)]
        self._columns.append({name.removeprefix(_KEPT): totals.pop(name) for name in kept})
        return self._summarize(totals)

    def rows(self, evaluation: Evaluation) -> list[dict[str, Any]]:
        if isinstance(review := self._job.observer, Review):
            rows = [] if review.notes.results is None else review.rows(review.notes.results)
            return rows + [{"input": sample.file, "error": sample.reason} for sample in evaluation.bad_samples]
        rows, found = [], iter(self._columns)
        for name, label in zip(validation_sets(self._job), evaluation.lengths, strict=True):
            errors = {sample.number: sample.reason for sample in evaluation.bad_samples if sample.dataset == label}
            numbers = [number for number in range(evaluation.lengths[label]) if number not in errors]
            columns = {key: own for key, own in (next(found) if numbers else {}).items() if len(own) == len(numbers)}
            if numbers and not columns:
                raise InputError("--out: the task's evaluate gives no value for each sample. Add eval.batch_size=1.")
            named = {"set": name} if name else {}
            rows += [
                named | {"sample": n} | {key: own[at] for key, own in columns.items()} for at, n in enumerate(numbers)
            ]
            rows += [named | {"sample": number, "error": reason} for number, reason in errors.items()]
        return rows


def _values(result: Any) -> list[Any]:
    """One for each sample, if that is what the result holds."""
    result = result.value if isinstance(result, Mean) else result.records if isinstance(result, Collect) else result
    if isinstance(result, Tensor | np.ndarray | np.generic):
        result = result.reshape(-1).tolist() if result.ndim == 0 or np.prod(result.shape[1:]) == 1 else []
    values = list(result) if isinstance(result, list | tuple) else [result]
    return values if all(isinstance(value, int | float | str) for value in values) else []
