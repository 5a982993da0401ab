"""The pictures, histograms and text of the report."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from samestep.fileio.json_lines import read_records
from samestep.runs import charts
from samestep.runs.markup import Html, tag
from samestep.runs.saved_run import SavedRun

T = TypeVar("T")

_MOST_STEPS, _MOST_NAMES, _LONGEST_SIDE = 8, 24, 900
_SMALL_BYTES = 100_000
_MOST_CHARACTERS = 10_000


def _embedded(file: Path) -> str | None:
    try:
        content, kind = file.read_bytes(), "png"
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            image.load()
            if len(content) > _SMALL_BYTES:
                image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
                image.convert("RGB").save(smaller := io.BytesIO(), "JPEG", quality=88, subsampling=0)
                content, kind = smaller.getvalue(), "jpeg"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):  # it may be half written
        return None
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _spread(items: Sequence[T]) -> list[T]:
    """Evenly, with the first and the last."""
    places = {round(n * (len(items) - 1) / (_MOST_STEPS - 1)) for n in range(_MOST_STEPS)}
    return [item for place, item in enumerate(items) if place in places]


def _slides(caption: str, number: int, slides: list[tuple[int, Html]]) -> Html:
    """The last shows, and a slider leads to the others."""
    frames = [tag("div", tag("small", f"step {step:,}"), content, class_="frame") for step, content in slides]
    slider = [tag("input", type="range", min=0, max=len(slides) - 1, value=len(slides) - 1, aria_label="step")]
    return tag(
        "figure",
        tag("figcaption", caption),
        tag("div", *frames, class_="frames"),
        *slider[: len(slides) - 1],
        data_run=number,
    )


def pictures(runs: Sequence[SavedRun], labels: Sequence[str]) -> Iterator[Html]:
    names = sorted({folder.name for run in runs for folder in run.folder.images.glob("*")})
    for name, number in ((name, number) for name in names[:_MOST_NAMES] for number in range(len(runs))):
        files = sorted(
            file for file in (runs[number].folder.images / name).glob("step-*.png") if file.stem[5:].isdecimal()
        )
        found = [(int(file.stem[5:]), _embedded(file)) for file in _spread(files)]
        if slides := [(step, tag("img", src=source, alt=name)) for step, source in found if source]:
            yield _slides(name + f" ({labels[number]})" * (len(runs) > 1), number, slides)


def histograms(runs: Sequence[SavedRun], labels: Sequence[str]) -> Iterator[Html]:
    def show(line: dict[str, Any], number: int) -> Html:
        return Html(charts.histogram(line["edges"], line["counts"], number))

    return _from_lines([run.folder.histograms for run in runs], labels, show)


def texts(runs: Sequence[SavedRun], labels: Sequence[str]) -> Iterator[Html]:
    def show(line: dict[str, Any], number: int) -> Html:
        return tag("pre", "\n" + line["text"][:_MOST_CHARACTERS])  # a browser drops the first line break

    return _from_lines([run.folder.texts for run in runs], labels, show)


def _from_lines(
    files: list[Path], labels: Sequence[str], show: Callable[[dict[str, Any], int], Html]
) -> Iterator[Html]:
    for number, file in enumerate(files):
        named: dict[str, list[dict[str, Any]]] = {}
        for line in read_records(file):
            own = named.setdefault(f"{line['split']} {line['name']}", [])
            own.append(line)
            if len(own) > 1000:  # thinned as it goes, so that a long log takes little memory
                del own[1:-1:2]
        for name, lines in list(named.items())[:_MOST_NAMES]:
            slides = [(line["step"], show(line, number)) for line in _spread(lines)]
            yield _slides(name + f" ({labels[number]})" * (len(files) > 1), number, slides)
