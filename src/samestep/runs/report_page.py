"""`samestep report`: one page that needs no other file and no network."""

import base64
import datetime
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from samestep.errors import InputError, abridge
from samestep.fileio.json_lines import read_records
from samestep.logs import spikes
from samestep.logs.console import format_duration, format_number
from samestep.runs import charts, curves, report_media, report_review
from samestep.runs.markup import Html, grid, join, section, table, tag
from samestep.runs.outputs import write_file
from samestep.runs.saved_run import SavedRun
from samestep.settings import flatten
from samestep.stopwatch import ACTIVITIES

_SIGNATURE = '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="generator" content="samestep">\n'
_MOST_CHARTS, _MOST_EVENTS, _MOST_MARKS, _MOST_CHARTED_MEMBERS = 60, 200, 30, 8
_MOST_SPIKES = 10
_EVENTS = {
    "stop": "stopped", "finish": "finished", "failure": "failed", "changed_settings": "changed settings",
    "skipped_step": "skipped a step", "skipped_sample": "skipped a sample", "mirror_failure": "the mirror failed",
    "loss_scale": "lowered the loss scale",
}  # fmt: skip


def write_report(runs: Sequence[SavedRun], out: Path | None) -> Path:
    out = runs[0].folder.path / "report.html" if out is None else out / "report.html" if out.is_dir() else out
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(_SIGNATURE)) != _SIGNATURE.encode():
                raise InputError(f"{out} exists, and is no report of samestep's. Choose another --out.")
    write_file(out, _Report(runs).page().encode(errors="backslashreplace"))
    return out


class _Report:
    def __init__(self, runs: Sequence[SavedRun]) -> None:
        self._runs = runs
        paths = [run.folder.path.resolve() for run in runs]
        self._labels = [str(path.relative_to(os.path.commonpath([p.parent for p in paths]))) for path in paths]
        self._axis = "samples_seen" if all(r.config.get("log", {}).get("axis") == "samples" for r in runs) else "step"
        self._series = [curves.read_series(run.folder.metrics, self._axis) for run in runs]
        self._per_class = self._find_per_class()
        self._of_classes = {f"{metric}/{member}" for metric, members in self._per_class.items() for member in members}

    def page(self) -> str:
        style, script = (Path(__file__).with_name(f"report.{kind}").read_text() for kind in ("css", "js"))
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        title = abridge(self._labels, 4)
        body = [
            tag("h1", title),
            table(["Run", "Status", "Step", "Best", "Time", "Samples/s", "Peak memory", "Skipped"], self._overview()),
            section("Validation", self._validation()),
            section("Test", self._scores([run.summary.get("test") or {} for run in self._runs])),
            section("Training", grid(self._charts("train"))),
            section("Spikes", table(["Run", "Step", "Value", "There", "Before", "To look into it"], self._spikes())),
            section("Mistakes", *report_review.mistakes(self._runs, self._labels)),
            section("Each class", *map(self._class_table, self._per_class)),
            section("Data", *report_review.data(self._runs, self._labels)),
            section("Pictures", grid(report_media.pictures(self._runs, self._labels))),
            section("Text", grid(report_media.texts(self._runs, self._labels))),
            section("Histograms", grid(report_media.histograms(self._runs, self._labels))),
            section("Where the time went", table(["Run", "", *ACTIVITIES], self._times())),
            section("Settings", *self._settings()),
            section(
                "Stops, resumes and skips", table(["Run", "Time (UTC)", "Step", "Event", "Details"], self._events())
            ),
        ]
        head = f'<meta http-equiv="Content-Security-Policy" content="{policy}"><link rel="icon" href="data:,">'
        head += f'<meta name="viewport" content="width=device-width">{tag("title", title)}<style>{style}</style>'
        return f"{_SIGNATURE}{head}\n{join(body)}\n<script>{script}</script></html>\n"

    def _name(self, number: int) -> Html:
        return join([tag("i", class_="swatch", style=f"background:{charts.colour(number)}"), self._labels[number]])

    def _overview(self) -> Iterator[list[object]]:
        for number, (run, series) in enumerate(zip(self._runs, self._series, strict=True)):
            summary, speeds = run.summary, [event for event in run.events if event.get("event") == "speed"]
            logged = [int(x[-1]) for x, _ in series.values()] if self._axis == "step" else []
            step = summary.get("step", max([0, *logged, *(event.get("step", 0) for event in run.events)]))
            best, skips = run.best, [event.get("event") for event in run.events]
            peaks = [event["peak_memory_mb"] for event in run.events if "peak_memory_mb" in event]
            yield [
                tag("label", tag("input", type="checkbox", checked="", value=number), self._name(number)),
                summary.get("status", "running, or killed"),
                f"{step:,}" + (f" of {summary['total_steps']:,}" if "total_steps" in summary else ""),
                f"{best['monitor']} {format_number(best['value'])}, at step {best['step']:,}" if best else "",
                format_duration(sum(_seconds(run).values())),
                _speed(speeds[-1]) if speeds else "",
                f"{max(peaks):,.0f} MB" if peaks else "",
                f"{skips.count('skipped_step')} steps, {skips.count('skipped_sample')} samples",
            ]

    def _find_per_class(self) -> dict[str, list[str]]:
        """Validation values called METRIC/CLASS, as against those of a phase or of one of several data sets."""
        names = dict.fromkeys(name for series in self._series for split, name in series if split == "val")
        listed = [run.metadata.get("classes") for run in self._runs]
        classes = {str(name) for own in listed if isinstance(own, list) for name in own}
        groups: dict[str, list[str]] = {}
        for metric, _, member in (name.partition("/") for name in names if "/" in name):
            groups.setdefault(metric, []).append(member)
        return {
            metric: members
            for metric, members in groups.items()
            if metric in names
            or f"m{metric}" in names
            or classes.issuperset(members)
            or (len(members) > _MOST_CHARTED_MEMBERS and not {"samples", "loss"} & set(members))
        }

    def _validation(self) -> Html:
        """One evaluation makes no curve."""
        scores = [{name: y for (split, name), (_, y) in series.items() if split == "val"} for series in self._series]
        if any(len(values) > 1 for own in scores for values in own.values()):
            return grid(self._charts("val"))
        return self._scores([{name: float(y[0]) for name, y in own.items() if len(y)} for own in scores])

    def _scores(self, scores: list[dict[str, Any]]) -> Html:
        names = [name for name in dict.fromkeys(name for own in scores for name in own) if name not in self._of_classes]
        rows = (
            [self._name(number), *(format_number(own[name]) if name in own else "" for name in names[:_MOST_CHARTS])]
            for number, own in enumerate(scores)
            if own
        )
        return table(["Run", *names[:_MOST_CHARTS]], rows)

    def _charts(self, split: str) -> Iterator[Html]:
        names = dict.fromkeys(name for series in self._series for own, name in series if own == split)
        monitors = {run.config.get("eval", {}).get("monitor") for run in self._runs}
        hidden = self._of_classes if split == "val" else set()
        shown = [name for name in names if name not in hidden and name.rpartition("/")[2] not in ("samples", "partial")]
        resumes = [event["step"] for run in self._runs for event in run.events if event.get("resumed")]
        marks = [(step, "") for step in resumes] if self._axis == "step" and len(resumes) <= _MOST_MARKS else []
        for name in sorted(shown, key=lambda name: split == "val" and name not in monitors)[:_MOST_CHARTS]:
            own = [
                (number, series[split, name]) for number, series in enumerate(self._series) if (split, name) in series
            ]
            lines = [curves.thinned(self._labels[number], number, *values) for number, values in own]
            chart = Html(charts.line_chart(lines, self._axis.partition("_")[0], marks=marks, whole_x=True))
            is_partial = split == "val" and any(("val", "partial") in series for series in self._series)
            yield tag("figure", tag("figcaption", name + " (partial)" * is_partial), chart, tag("output"))
        if shown[_MOST_CHARTS:]:
            yield tag("p", f"Only in metrics.jsonl: {abridge(shown[_MOST_CHARTS:], 20)}.")

    def _spikes(self) -> Iterator[list[object]]:
        for number, (run, series) in enumerate(zip(self._runs, self._series, strict=True)):
            found = []
            for name in spikes.loss_names(name for split, name in series if split == "train"):
                places, losses = series["train", name]
                found += [(places[n], name, losses[n], usual) for n, usual in spikes.find_spikes(losses)]
            found.sort(key=lambda spike: (spike[3] - spike[2]) / (abs(spike[3]) or 1))
            steps = _steps_at(run, {spike[0] for spike in found}) if found and self._axis != "step" else {}
            for place, name, loss, usual in sorted(found[:_MOST_SPIKES]):
                step = steps.get(place, int(place))
                command = tag("code", spikes.replay_command(run.name, step))
                yield [self._name(number), f"{step:,}", name, format_number(loss), format_number(usual), command]

    def _class_table(self, metric: str) -> Html:
        def cell(number: int, member: str) -> Html:
            if (found := self._series[number].get(("val", f"{metric}/{member}"))) is None:
                return Html("")
            value = float(found[1][-1])
            style = f"width:{80 * value:.0f}px;background:{charts.colour(number)}"
            return join(
                [
                    tag("span", f"{value:.4g}", class_="number"),
                    tag("i", class_="bar", style=style) if 0 <= value <= 1 else "",
                ]
            )

        numbers = range(len(self._runs))
        rows = ([member, *(cell(number, member) for number in numbers)] for member in self._per_class[metric])
        return table([f"{metric}, as last evaluated", *map(self._name, numbers)], rows)

    def _times(self) -> Iterator[list[object]]:
        for number, seconds in enumerate(map(_seconds, self._runs)):
            if total := sum(seconds.values()):
                parts = (
                    tag("i", class_=name, style=f"flex:{seconds[name] / total:.4f}", title=name) for name in ACTIVITIES
                )
                shares = (
                    join([tag("i", class_=f"swatch {name}"), f"{seconds[name] / total:.1%}"]) for name in ACTIVITIES
                )
                yield [self._name(number), tag("div", *parts, class_="stack"), *shares]

    def _settings(self) -> list[Html]:
        settings = [flatten(run.facts) for run in self._runs]
        rows = [
            [key, *(_short(own.get(key, "")) for own in settings)]
            for key in dict.fromkeys(k for own in settings for k in own)
        ]
        head = list(map(self._name, range(len(settings))))
        differing = table(["What differs", *head], (row for row in rows if len(set(row[1:])) > 1))
        same = tag("p", "The runs have the same settings.") if len(settings) > 1 else Html("")
        return [differing or same, tag("details", tag("summary", "All settings"), table(["Key", *head], rows))]

    def _events(self) -> Iterator[list[object]]:
        for number, run in enumerate(self._runs):
            told = [event for event in run.events if event.get("event") in (*_EVENTS, "start")]
            skips = [event for event in told if event["event"].startswith(("skipped", "loss_scale"))]
            left_out = set(map(id, skips[_MOST_EVENTS:]))
            for event in (event for event in told if id(event) not in left_out):
                what = _EVENTS.get(event["event"]) or ("resumed" if event.get("resumed") else "started")
                when = datetime.datetime.fromtimestamp(event.get("time", 0), datetime.UTC)
                yield [
                    self._name(number),
                    f"{when:%Y-%m-%d %H:%M:%S}",
                    f"{event.get('step', 0):,}",
                    what,
                    join([_details(event), " ", tag("code", spikes.replay_command(run.name, event["step"]))])
                    if event["event"] == "skipped_step"
                    else _details(event),
                ]
            if left_out:
                yield [self._name(number), "", "", "", f"{len(left_out):,} more skips are in events.jsonl."]


def _steps_at(run: SavedRun, samples_seen: set[float]) -> dict[float, int]:
    lines = read_records(run.folder.metrics)
    return {line["samples_seen"]: line["step"] for line in lines if line.get("samples_seen") in samples_seen}


def _speed(event: dict[str, Any]) -> str:
    units = [(key.removesuffix("_per_second"), value) for key, value in event.items() if key.endswith("_per_second")]
    return f"{units[0][1]:,.1f}" + "".join(f" ({value:,.0f} {unit}/s)" for unit, value in units[1:])


def _seconds(run: SavedRun) -> dict[str, float]:
    """Each start counts from zero, so its last figures are added up."""
    starts: list[dict[str, float]] = [{}]
    for event in run.events:
        if event.get("event") == "start":
            starts.append({})
        elif event.get("event") == "speed":
            starts[-1] = event.get("seconds", {})
    return {name: sum(seconds.get(name, 0) for seconds in starts) for name in ACTIVITIES}


def _details(event: dict[str, Any]) -> str:
    if event["event"] == "start":
        return (
            f"{event.get('processes')} process(es), {event.get('threads')} thread(s), {event.get('workers')} worker(s)"
        )
    if event["event"] == "changed_settings":
        return _short("; ".join(f"{change['key']}: {change['old']} → {change['new']}" for change in event["changes"]))
    facts = [event.get(key) for key in ("phase", "file", "reason", "loss_scale")]
    facts += [f"samples {abridge(event['samples'], 8)}"] if "samples" in event else []
    return _short("; ".join(str(fact) for fact in facts if fact is not None))


def _short(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if len(text) <= 400 else text[:400] + "…"
