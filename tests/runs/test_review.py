"""The report's view of the data and the mistakes, opened in a real browser."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from harness import Command, Run

HOSTILE = '<img src=x onerror="window.hit=1">'
BLUE, RED = (30, 60, 200), (200, 30, 30)


def save(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("needs Chromium on the PATH: apt-get install chromium")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


def opened(browser, run):
    Command(["report", run.out], run.out.parent).expect(0)
    page, problems = browser.new_page(), []
    page.on("console", lambda message: problems.append(message.text))
    page.goto((run.out / "report.html").as_uri())
    assert not problems and not page.evaluate("window.hit")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


def test_a_wrong_label_leads_the_mistakes_and_1000_classes_stay_readable(tmp_path, browser):
    for split in ("train", "val"):
        for name, colour in (("blue", BLUE), (HOSTILE, RED)):
            for number in range(4):
                noise = np.random.default_rng(number).integers(0, 20, (32, 32, 3))
                save(tmp_path / "data" / split / name / f"{split}{number}.png", noise + colour + len(split))
    save(tmp_path / "data/val/blue" / f"{HOSTILE}.png", np.full((32, 32, 3), RED))
    settings = ["data=data", "model=test_resnet", "pretrained=false", "image_size=32", "eval_size=32", "freeze=0"]
    settings = [f"options.{setting}" for setting in settings]
    run = Run(tmp_path / "run", "classification/small").train(*settings, "steps=20", "batch_size=8", "workers=0")
    shutil.rmtree(tmp_path / "data")  # the report needs only the run

    page = opened(browser, run)
    (worst,) = page.locator("#mistakes .gallery figure").all()
    assert f"val/blue/{HOSTILE}.png" in worst.inner_text() and f"label: blue\nmodel: {HOSTILE}" in worst.inner_text()
    assert page.locator(".confusion td").all_inner_texts() == ["4", "", "1", "4"]
    assert page.locator("#data .count").all_inner_texts() == ["4", "4", "4", "5"]
    assert page.locator("#data img").count() == 8

    part = json.loads((file := run.out / "review/val.json").read_text())
    part["classes"] = [f"class {number}, which has a long name" for number in range(1000)]
    part["confusion"] = [[n, (n + gap) % 1000, 9 if n == 777 else 1] for n in range(1000) for gap in (0, 7)]
    file.write_text(json.dumps(part))
    page = opened(browser, run)
    assert (
        page.locator(".confusion tbody tr").count() == 24 and page.locator(".confusion").bounding_box()["width"] < 900
    )
    assert page.locator("#mistakes .scroll tbody td").all_inner_texts()[:2] == [part["classes"][n] for n in (777, 784)]


def test_segmentation_shows_its_worst_images(tmp_path, browser):
    for split in ("train", "val"):
        for number in range(4):
            mask = np.tile(np.arange(64) > 16 + 8 * number + len(split), (48, 1))
            save(tmp_path / "data" / split / f"{number}.png", np.where(mask[..., None], RED, BLUE))
            save(tmp_path / "data" / f"{split}annot/{number}.png", mask ^ ((split, number) == ("val", 2)))
    settings = ["data=data", f"classes=[sea, '{HOSTILE}']", "backbone=test_resnet", "pretrained=false", "freeze=0"]
    settings = [f"options.{setting}" for setting in (*settings, "crop_size=48", "bn_momentum=0.5", "decoder_width=8")]
    run = Run(tmp_path / "run", "segmentation/pretrained").train(*settings, "steps=20", "batch_size=4")

    page = opened(browser, run)
    worst = page.locator("#mistakes .gallery figure").first
    assert "val/2.png" in worst.inner_text() and worst.locator("img").evaluate("image => image.naturalWidth") == 3 * 64
    assert HOSTILE in page.inner_text("#mistakes .legend") and page.locator(".confusion td").count() == 4
    assert sum(int(text.replace(",", "")) for text in page.locator("#data .count").all_inner_texts()) == 8 * 48 * 64
