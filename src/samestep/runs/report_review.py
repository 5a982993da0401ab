"""The report's view of a run's data and its mistakes, from the files in `review/`."""

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from samestep.runs import charts
from samestep.runs.markup import Html, grid, join, table, tag
from samestep.runs.saved_run import SavedRun

Part = dict[str, Any]

_MOST_CLASSES, _MOST_PAIRS = 24, 20
_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}


def mistakes(runs: Sequence[SavedRun], labels: Sequence[str]) -> Iterator[Html]:
    return _each(runs, labels, {"val": _results, "test": _results})


def data(runs: Sequence[SavedRun], labels: Sequence[str]) -> Iterator[Html]:
    return _each(runs, labels, {"data": _counts, "batch": _batch})


def _each(
    runs: Sequence[SavedRun], labels: Sequence[str], views: dict[str, Callable[[Part, str, int], list[Html]]]
) -> Iterator[Html]:
    for number, (run, label) in enumerate(zip(runs, labels, strict=True)):
        for name, view in views.items():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # absent, or from another version
                title, *content = view(
                    json.loads((run.folder.path / "review" / f"{name}.json").read_bytes()), name, number
                )
                yield tag("div", tag("h3", title, f" ({label})" * (len(runs) > 1)), *content, data_run=number)


def _results(part: Part, split: str, number: int) -> list[Html]:
    overview = _confusion(part, number) if "confusion" in part else []
    overview += [table(part["table"][0], part["table"][1:])] if "table" in part else []
    for chart in part.get("scatters", ()):
        drawn = charts.scatter(np.array(chart["truth"]), np.array(chart["predicted"]), number)
        overview.append(tag("figure", tag("figcaption", chart["name"]), Html(drawn), class_="scatter"))
    said = part.get("caption", "The worst mistakes, worst first. Wrong labels show up here.")
    worst = tag("div", tag("p", said if part["pictures"] else "There is no mistake."), *_gallery(part), class_="worst")
    title = join([f"{_SPLITS[split]}, with the weights of step {part['step']:,}"])
    return [title, tag("div", tag("div", *overview), worst, class_="beside")]


def _confusion(part: Part, number: int) -> list[Html]:
    """Of many classes, it shows those in the commonest mistakes."""
    classes, cells = part["classes"], {(truth, given): count for truth, given, count in part["confusion"]}
    totals = Counter[int]()
    for (truth, _), count in cells.items():
        totals[truth] += count
    wrong = sorted((pair for pair in cells if pair[0] != pair[1]), key=lambda pair: -cells[pair])
    is_cut, in_shares = len(classes) > _MOST_CLASSES, part["unit"] == "pixels"
    ranked = dict.fromkeys([*(label for pair in wrong for label in pair), *range(len(classes))])
    shown = sorted(list(ranked)[:_MOST_CLASSES])

    def cell(truth: int, given: int) -> Html:
        if not (count := cells.get((truth, given), 0)):
            return tag("td")
        share = count / totals[truth]
        paint = f"{'#0072b2' if truth == given else '#d55e00'}{round(170 * share**0.5):02x}"
        told = f"{count:,} {part['unit']} of {classes[truth]} taken for {classes[given]} ({share:.1%})"
        text = f"{count:,}" if not in_shares else f"{100 * share:.0f}" if share >= 0.005 else ""
        return tag("td", text, style=f"background:{paint}", title=told)

    def name(label: int) -> Html:
        return tag("th", tag("span", classes[label], title=classes[label]))

    head = tag("thead", tag("tr", tag("th"), *map(name, shown)))
    body = tag("tbody", *(tag("tr", name(truth), *(cell(truth, given) for given in shown)) for truth in shown))
    said = f"Confusion matrix, in {'% of ' * in_shares}{part['unit']}. Rows are the truth."
    said += f" These are the {len(shown)} most confused of {len(classes):,} classes." * is_cut
    pairs = (
        [classes[a], classes[b], f"{cells[a, b]:,}", f"{cells[a, b] / totals[a]:.0%}"] for a, b in wrong[:_MOST_PAIRS]
    )
    commonest = [table(["Truth", "Taken for", part["unit"].capitalize(), "Share"], pairs)] if is_cut else []
    return [tag("p", said), tag("table", head, body, class_="confusion"), *commonest]


def _gallery(part: Part) -> list[Html]:
    def figure(picture: Part) -> Html:
        source = f"data:image/jpeg;base64,{picture['jpeg']}"
        image = [tag("img", src=source, alt="")] if picture["jpeg"] else []
        named = [tag("small", picture["name"])] if "name" in picture else []
        return tag("figure", *image, tag("figcaption", *(tag("div", line) for line in picture["lines"]), *named))

    keys = [
        tag("span", tag("i", class_="swatch", style=f"background:#{int(colour):06x}"), name)
        for name, colour in part.get("legend", ())
    ]
    legend = [tag("p", *keys, class_="legend")] if keys else []
    return [*legend, tag("div", *map(figure, part["pictures"]), class_="gallery" + " wide" * bool(part.get("is_wide")))]


def _batch(part: Part, name: str, number: int) -> list[Html]:
    return [Html("Training images as the network gets them, after augmentation"), *_gallery(part)]


def _counts(part: Part, name: str, number: int) -> list[Html]:
    if "histograms" in part:
        drawn = ((own["name"], charts.histogram(own["edges"], own["counts"], number)) for own in part["histograms"])
        figures = (tag("figure", tag("figcaption", caption), Html(chart)) for caption, chart in drawn)
        return [Html("The numbers in training"), grid(figures)]
    classes, counts = part["classes"], part["counts"]
    first, largest = next(iter(counts.values())), {split: max(*own, 1) for split, own in counts.items()}

    def cell(split: str, label: int) -> Html:
        style = f"width:{120 * counts[split][label] / largest[split]:.0f}px;background:{charts.colour(number)}"
        return join(
            [tag("span", f"{counts[split][label]:,}", class_="number count"), tag("i", class_="bar", style=style)]
        )

    is_long = len(classes) > _MOST_CLASSES
    order = sorted(range(len(classes)), key=first.__getitem__) if is_long else range(len(classes))
    rows = ([classes[label], *(cell(split, label) for split in counts)] for label in order)
    title = join([f"The {part['unit']} of each class", part.get("caption", ""), ", rarest first" * is_long])
    return [title, table(["Class", *(_SPLITS[split] for split in counts)], rows)]
