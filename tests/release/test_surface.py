"""Every name, argument, flag and setting of a release is still there."""

import json
from pathlib import Path

import pytest

from harness import Command

pytestmark = pytest.mark.release

SCRIPT = Path(__file__).with_name("list_surface.py")
SAMPLES = (
    "Trainer.fit(stop_at)",
    "Job(sort_key)",
    "Task.log_image(images)",
    "samestep train --accept-changes",
    "samestep compat deepcam --lr_schedule",
    "choice Format=onnx",
    "setting optimizer.groups.frozen",
    "setting sharding.=full",
    "recipe segmentation(crop_size)",
    "graph networks light_rrdb(growth)",
    "preset byol/small",
)


def test_nothing_that_was_offered_is_gone_or_changed(release, tmp_path):
    release.command([SCRIPT, "then.json"], tmp_path).expect(0)
    Command(["now.json"], tmp_path, script=SCRIPT).expect(0)
    then, now = (json.loads((tmp_path / name).read_text()) for name in ("then.json", "now.json"))
    assert [name for name in SAMPLES if name not in then] == []
    assert {name: now.get(name, "gone") for name in then} == then
    newly_required = [
        name
        for name, about in now.items()
        if name not in then and name.partition("(")[0] in then and about and about["default"] == "required"
    ]
    assert newly_required == []
