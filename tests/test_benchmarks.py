"""The benchmarks take hours, so a moved name or an unfair contender would otherwise be found late."""

import ast
import importlib
import pkgutil

import pytest
import torch

from harness import ROOT, real_data

BENCHMARKS = ROOT / "benchmarks"


def test_every_name_that_they_import_from_samestep_exists():
    names = {
        f"{node.module}.{alias.name}"
        for file in BENCHMARKS.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "samestep"
        for alias in node.names
    }
    assert names
    for name in sorted(names):
        pkgutil.resolve_name(name)


def test_the_tuned_peers_get_the_photos_that_torchvision_gives(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    works = importlib.import_module("contenders.works")
    monkeypatch.setattr(works, "DATA", real_data("photos").parent)
    plain, tuned = (works.make("mobilenet_v2", is_tuned) for is_tuned in (False, True))
    assert (len(tuned.train), len(tuned.val)) == (len(plain.train), len(plain.val))
    assert tuned.prepare(tuned.train[0][0][None]).shape == plain.train[0][0][None].shape
    for index in (0, 150, 299):
        (image, label), (expected, expected_label) = tuned.val[index], plain.val[index]
        assert label == expected_label
        # A JPEG file that is decoded at a reduced size differs a little.
        assert torch.dist(tuned.prepare(image[None])[0], expected, 1) / expected.numel() == pytest.approx(0, abs=0.05)
