"""Saving: its format, damage, pruning, and a crash at every point."""

import collections
import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import NOISY, TASKS, Command, assert_same_bits
from samestep.checkpoint import encoding, tensor_file
from samestep.fileio import files

SAVING = {**NOISY, "bitwise": True, "checkpoint": {"every": 2}}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("how", ["kill", "full"])
def test_a_crash_or_a_full_disk_at_every_file_operation(how, tmp_path):
    output = Command([how], tmp_path, script=TASKS / "breaking_disk.py").expect(0).output
    assert int(re.search(r"broke (\d+) operations", output)[1]) > 120
    assert output.count("passed over") <= 1 and "damaged" not in output


def test_a_failed_save_ends_all_ranks_and_leaves_the_older_ones(new_run, unbroken):
    run = new_run(SAVING).train("--stop-at", 4, status=75)
    obstacle = run.out / "checkpoints" / "step-00000006.partial"
    obstacle.touch()
    run.start(nproc=2).expect_error(1, "Cannot save the checkpoint", "Earlier checkpoints are whole")
    assert (run.summary()["status"], run.saved_steps()) == ("failed", [2, 4])
    obstacle.unlink()
    assert_same_bits(run.train(), unbroken(SAVING))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(folder / "model.safetensors"),
    "a missing file": lambda folder: (folder / "ema.safetensors").unlink(),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "half a manifest": lambda folder: (folder / "manifest.json").write_text('{"format_version": 1, "fi'),
    "another step's files": lambda folder: shutil.copytree(
        folder.with_name("step-00000006"), folder, dirs_exist_ok=True
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over(damage, new_run, unbroken):
    run = new_run(SAVING).train("--stop-at", 8, status=75)
    DAMAGE[damage](run.checkpoints()[-1])
    run.start().expect(0, "Warning: Passing over the damaged checkpoint", "Resuming from step 6")
    assert_same_bits(run, unbroken(SAVING))
    assert run.saved_steps() == [8, 10, 12]


def test_if_all_are_damaged_nothing_starts_again(new_run):
    run = new_run(SAVING).train("--stop-at", 4, status=75)
    DAMAGE["no manifest"](run.checkpoints()[0])
    DAMAGE["a flipped bit"](run.checkpoints()[1])
    before = run.metrics()
    run.start(nproc=2).expect_error(1, "Every checkpoint", "manifest.json is missing", "does not match its checksum")
    assert (run.metrics(), run.saved_steps()) == (before, [2, 4])


def test_pruning_spares_the_longer_interval_and_other_people_s_files(new_run):
    run = new_run(SAVING, checkpoint={"every": 2, "keep": 2, "keep_every": "1 epoch"})
    (run.out / "checkpoints" / "mine").mkdir(parents=True)
    (run.out / "notes.txt").write_text("mine")
    run.train("--stop-at", 2, status=75)
    (run.checkpoints()[0] / "notes.txt").write_text("mine too")
    assert run.train("steps=14", "--accept-changes").saved_steps() == [5, 10, 12, 14]
    assert sorted(path.read_text() for path in run.out.rglob("notes.txt")) == ["mine", "mine too"]
    assert (run.out / "checkpoints" / "mine").is_dir()


def test_a_folder_with_files_that_a_run_would_overwrite_is_refused(new_run):
    run = new_run(NOISY)
    run.out.mkdir()
    (run.out / "model.safetensors").write_text("precious")
    run.start(nproc=2).expect_error(2, "is no samestep run", "model.safetensors")
    assert [path.name for path in run.out.iterdir()] == ["model.safetensors"]


def test_a_checkpoint_is_a_manifest_and_safetensors_files(unbroken):
    folder = unbroken(SAVING).checkpoints()[-1]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *manifest["files"]}
    for name in manifest["files"]:
        safetensors.torch.load_file(folder / name)


def tensor_of(dtype, shape, transposed):
    tensor = torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)
    return tensor.mT if transposed and tensor.dim() > 1 else tensor


DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.builds(np.arange, st.integers(0, 3)),
    st.builds(np.float32, st.integers(0, 3)),
    st.builds(tensor_of, st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.booleans()),
)
KEYS = st.sampled_from(["a", "a/0", "", "$tensor", "__metadata__", "é", 0, (1, 2)])
STATES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(collections.deque)
        | st.dictionaries(KEYS, inner)
    ),
    max_leaves=12,
)


@given(state=st.dictionaries(KEYS, STATES))
def test_any_state_comes_back_as_it_was(state, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "state.safetensors"
    copy = encoding.snapshot({"part": encoding.encode(state)})["part"]
    files.write_file(path, tensor_file.file_chunks(copy))
    assert repr(tensor_file.read_file(path).decode()) == repr(state)
