"""A classifier's data and mistakes, for the report and for `samestep eval`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

import samestep
from samestep.recipes.classification.data import Images
from samestep.recipes.classification.splits import class_counts
from samestep.recipes.classification.task import Classifier, Results
from samestep.recipes.common.review import Part, Review, as_jpeg, short_names

_MOST_MISTAKES, _MOST_POINTS, _MOST_CHARTS, _BINS, _HEIGHT = 24, 1000, 8, 24, 192


class ImageReview(Review):
    def __init__(
        self, task: Classifier, sets: Mapping[str, Images], then: Callable[[dict[str, Any]], None] | None = None
    ) -> None:
        assert task.notes is not None
        super().__init__(task.notes, then)
        self._task, self._sets = task, sets

    def of_data(self) -> Part:
        names = self._task.classes
        if self._task.target != "number":
            counts = {split: class_counts(own.labels, len(names)).tolist() for split, own in self._sets.items()}
            return {"classes": list(names), "unit": "images", "counts": counts}
        histograms = []
        for name, values in zip(names[:_MOST_CHARTS], self._sets["train"].labels.T, strict=False):
            heights, edges = np.histogram(values, _BINS)
            histograms.append({"name": name, "counts": heights.tolist(), "edges": edges.tolist()})
        return {"histograms": histograms}

    def of_batch(self, batch: tuple[Tensor, Tensor]) -> Part:
        pictures = [
            {"jpeg": as_jpeg(image.numpy(), _HEIGHT), "lines": [self._task.in_words(truth)]}
            for image, truth in zip(*batch, strict=True)
        ]
        return {"pictures": pictures}

    def of_results(self, results: Results, split: str) -> Part:
        task, order = self._task, results.losses.argsort(descending=True, stable=True)
        worst = order[task.is_wrong(results)[order]][:_MOST_MISTAKES].tolist()
        names = short_names([results.files[n] for n in worst], results.files)
        pictures = [
            {
                "jpeg": self._picture(self._sets[split], results, n),
                "name": name,
                "lines": [f"label: {task.in_words(results.truth[n])}", f"model: {task.answer_in_words(results, n)}"],
            }
            for n, name in zip(worst, names, strict=True)
        ]
        return {"pictures": pictures, **self._overview(results)}

    def _picture(self, images: Images, results: Results, number: int) -> str | None:
        """Where the data is split among hosts, this one may have another image at that index, or none."""
        index = results.indices[number]
        try:
            is_here = index < len(images) and images.files[index] == results.files[number]
            return as_jpeg(images[index][0].numpy(), _HEIGHT) if is_here else None
        except samestep.SampleError:
            return None

    def _overview(self, results: Results) -> Part:
        names, truth, answers = list(self._task.classes), results.truth, results.answers
        if self._task.target == "class":
            pairs = Counter(zip(truth.tolist(), answers[:, 0].long().tolist(), strict=True))
            return {"classes": names, "unit": "images", "confusion": [[*pair, n] for pair, n in sorted(pairs.items())]}
        if self._task.target == "labels":
            said = answers > 0.5
            counts = [part.sum(0).tolist() for part in (said & truth, ~said & truth, said & ~truth)]
            return {"table": [["Label", "Found", "Missed", "Wrongly given"], *zip(names, *counts, strict=True)]}
        gap = -(-len(truth) // _MOST_POINTS)
        charts = [
            {"name": name, "truth": truth[::gap, n].tolist(), "predicted": answers[::gap, n].tolist()}
            for n, name in enumerate(names[:_MOST_CHARTS])
        ]
        return {"scatters": charts}

    def rows(self, results: Results) -> list[dict[str, Any]]:
        is_wrong = self._task.is_wrong(results).tolist()
        return [
            {"input": file, **self._task.as_row(results, n)}
            | ({} if self._task.target == "number" else {"correct": not is_wrong[n]})
            | {"loss": float(f"{results.losses[n]:.6g}")}
            for n, file in enumerate(results.files)
        ]
