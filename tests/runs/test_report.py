"""The report, opened in a real browser."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import EXECUTE, NOISY, Command, make_run
from samestep.runs import charts, curves

HOSTILE = '<img src=x onerror="window.hit=1"></script>'
RECIPE = f"""
import dataclasses, sys, torch
sys.path.insert(0, {str(os.path.dirname(NOISY["recipe"]))!r})
import noisy

class Shown(noisy.Noisy):
    def evaluate(self, batch):
        self.log_image("inputs", batch[0][:, :1])
        self.log_histogram("weights", self.net[0].weight)
        results = super().evaluate(batch)
        return results | {{"accuracy/" + name: results["accuracy"] for name in ({HOSTILE!r}, "cat")}}

def build(note: str = ""):
    return dataclasses.replace(noisy.build(), task=Shown(6))
"""  # noqa: PTH120


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "shown.py").write_text(RECIPE)
    config = {**NOISY, "recipe": "shown.py:build"}
    ended = make_run(folder, "ended", config).train("--stop-at", 5, status=75).train(env={"NAN_LOSS_STEPS": 7})
    live = make_run(folder, "<b>live", config, seed=1, options={"note": HOSTILE}).train("--stop-at", 9, status=75)
    (live.out / "summary.json").unlink()
    with (live.out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 12, "spl')
    (folder / "shown.py").write_text("raise SystemExit('the recipe was imported')")
    return ended, live


def test_in_a_browser(runs, tmp_path):
    from playwright.sync_api import sync_playwright

    ended, live = runs
    Command(["report", ended.out, live.out], tmp_path).expect(0, str(ended.out / "report.html"))
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium on the PATH: apt-get install chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        problems, requests = [], []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((ended.out / "report.html").as_uri())

        chart = page.locator("#validation figure").first
        assert chart.locator("figcaption").inner_text() == "loss" and chart.locator("polyline:visible").count() == 2
        chart.locator("svg").hover(position={"x": chart.bounding_box()["width"] - 30, "y": 50})
        assert f"ended: {ended.summary()['val']['loss']:.5g} at 12" in chart.locator("output").inner_text()
        assert HOSTILE in page.inner_text("#each-class") and HOSTILE in page.inner_text("#settings")
        assert "seed\t0\t1" in page.inner_text("#settings") and "batch_size" not in page.inner_text("#settings")
        assert all(word in page.inner_text("section:last-of-type") for word in ("stopped", "resumed", "skipped a step"))
        assert "%" in page.inner_text("#where-the-time-went") and page.locator("#histograms svg:visible").count() == 2
        picture = page.locator("#pictures figure").first
        assert picture.locator("img:visible").evaluate("image => image.naturalWidth") > 0
        picture.locator("input").fill("0")
        assert picture.locator("small:visible").inner_text() == "step 4"
        page.get_by_label("<b>live").uncheck()
        assert chart.locator("polyline:visible").count() == 1
        assert page.screenshot(path=tmp_path / "report.png", full_page=True) and not page.evaluate("window.hit")
    assert problems == [] and [url for url in requests if not url.startswith("data:")] == [page.url]


def test_it_replaces_only_a_report(runs, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    Command(["report", runs[0].out, "--out", "notes.html"], tmp_path).expect_error(2, "is no report")
    for _ in range(2):
        Command(["report", runs[0].out, "--out", "r.html"], tmp_path).expect(0)


@pytest.mark.parametrize(
    "arguments", [["--help"], ["presets"], ["train", "classification", "epoch=1", "--out", "x"], ["report", "RUN"]]
)
def test_quick_commands_do_not_import_pytorch(arguments, runs, tmp_path):
    words = [runs[0].out if word == "RUN" else word for word in arguments]
    command = Command([sys.executable, "-X", "importtime", "-m", "samestep", *words], tmp_path, script=EXECUTE)
    assert command.status == (2 if "train" in words else 0)
    assert "| samestep.cli.main" in command.output and " torch\n" not in command.output


def test_a_long_log_is_thinned_and_keeps_its_spike(tmp_path):
    with (tmp_path / "metrics.jsonl").open("w") as log:
        for step in range(1, 50_001):
            print(json.dumps({"step": step, "split": "train", "loss": {777: 9.0, 778: None}.get(step, 1.0)}), file=log)
    x, y = curves.read_series(tmp_path / "metrics.jsonl", "step")["train", "loss"]
    curve = curves.thinned("run", 0, x, y)
    assert len(x) == 49_999 and len(curve.x) == 400 and curve.x[-1] == 50_000
    assert curve.high.max() == 9 and curve.low.min() == 1 and curve.y.max() == pytest.approx(1 + 8 / 125, rel=1e-3)


@given(st.lists(st.floats(-1e299, 1e299), min_size=1, max_size=20))
def test_any_values_are_drawn_inside_the_chart(values):
    curve = curves.thinned("run", 0, np.arange(len(values), dtype=float), np.array(values))
    points = charts.line_chart([curve], "step").partition('<polyline points="')[2].partition('"')[0]
    places = np.array([point.split(",") for point in points.split()], dtype=float)
    assert len(places) == len(values) and (places >= 0).all() and (places <= [charts.WIDTH, charts.HEIGHT]).all()
