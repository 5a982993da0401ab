"""Saving, pruning and rewinding a folder, read back by the safetensors library."""

import functools
import io
import os
import threading

import pytest
import torch
from safetensors.torch import load_file

from harness import Run
from samestep import RunError
from samestep.checkpoint import store
from samestep.checkpoint.checkpointer import Checkpointer
from samestep.checkpoint.encoding import encode
from samestep.checkpoint.ownership import Ownership
from samestep.checkpoint.run_folder import RunFolder
from samestep.checkpoint.sparing import Sparing
from samestep.checkpoint.storage import Storage
from thread_world import one_process


class Saver:
    """A checkpointer, its log and its lock. A save begins to write only while `may_write` is set."""

    def __init__(self, path, keep=2, is_writer=True):
        self.world, self.events, self.may_write = one_process(), [], threading.Event()
        self.may_write.set()
        found, damaged = (folder := RunFolder(path)).checkpoints.newest()
        ownership = Ownership(folder, self) if is_writer else None
        storage = Storage(folder, ownership=ownership, checkpoint=found, damaged=damaged)
        self.checkpointer = Checkpointer(storage, keep, {}, self, self.world)

    def event(self, kind, step, **details):
        self.events.append((kind, step))

    def is_held(self):
        return self.may_write.wait(60)

    def save(self, step, weight=None, keep_forever=False, in_background=False):
        weight = torch.tensor(float(step)) if weight is None else weight
        parts = {store.STATE: encode({}), store.OPTIMIZERS: encode({}), store.MODEL: encode({"weight": weight})}
        self.checkpointer.save(step, parts, keep_forever=keep_forever, in_background=in_background)

    def save_best(self, value):
        self.checkpointer.save_weights(store.BEST, encode({"weight": torch.tensor(value)}), in_background=True)


def count_call(calls, function, *arguments, **keywords):
    result = function(*arguments, **keywords)
    calls += result if function.__name__ == "listdir" else [function]
    return result


def weight_in(folder, name="model"):
    return load_file(folder / f"{name}.safetensors")["weight"].item()


def test_a_save_in_the_background_holds_the_weights_as_they_were(tmp_path):
    saver, weight = Saver(tmp_path), torch.tensor(1.0)
    saver.may_write.clear()
    saver.save(1, weight, in_background=True)
    weight += 1
    assert not saver.events and not Run(tmp_path).checkpoints()
    saver.may_write.set()
    saver.checkpointer.wait()
    assert saver.events == [("save", 1)] and list(map(weight_in, Run(tmp_path).checkpoints())) == [1]


@pytest.mark.parametrize("in_background", [False, True])
def test_the_latest_stay_and_those_kept_forever_even_if_they_are_saved_again(in_background, tmp_path):
    saver = Saver(tmp_path, keep=2)
    for step, keep_forever in [(1, False), (2, True), (2, False), (3, False), (4, False), (5, False)]:
        saver.save(step, keep_forever=keep_forever, in_background=in_background)
    saver.checkpointer.wait()
    assert Run(tmp_path).saved_steps() == list(map(weight_in, Run(tmp_path).checkpoints())) == [2, 4, 5]


def test_a_checkpoint_is_on_the_disk_before_it_gets_its_name_and_the_name_before_pruning(tmp_path, monkeypatch):
    saver, flushes, root = Saver(tmp_path, keep=1), [], tmp_path / "checkpoints"
    saver.save(1)
    monkeypatch.setattr(os, "fsync", lambda file: flushes.append((os.fstat(file).st_ino, Run(tmp_path).saved_steps())))
    saver.save(2)
    (folder,) = Run(tmp_path).checkpoints()
    assert [path.name for path in (folder, *folder.iterdir()) if (path.stat().st_ino, [1]) not in flushes] == []
    assert (root.stat().st_ino, [1, 2]) in flushes


def test_rewinding_brings_back_the_best_weights_of_the_checkpoint(tmp_path):
    saver = Saver(tmp_path)
    saver.save_best(1.0)
    saver.save(1)
    saver.save_best(2.0)
    saver.checkpointer.wait()
    assert weight_in(tmp_path, "best") == 2
    Saver(tmp_path).checkpointer.rewind(has_best=True)
    assert weight_in(tmp_path, "best") == 1
    Saver(tmp_path).checkpointer.rewind(has_best=False)
    assert not (tmp_path / "best.safetensors").exists()


def test_rewinding_finishes_a_save_that_lacks_only_its_name_and_sets_a_damaged_one_aside(tmp_path):
    saver = Saver(tmp_path, keep=3)
    for step in (1, 2, 3):
        saver.save(step)
    _, second, third = Run(tmp_path).checkpoints()
    second.rename(second.with_suffix(".partial"))
    (third / "model.safetensors").write_bytes(b"")
    (again := Saver(tmp_path)).checkpointer.rewind(has_best=False)
    assert Run(tmp_path).saved_steps() == [1, 2] and weight_in(again.checkpointer.last.folder) == 2
    assert (third.with_name(f"damaged-{third.name}") / "manifest.json").is_file()


@pytest.mark.parametrize("in_background", [False, True])
def test_a_failed_save_is_deferred_and_nothing_is_written_or_pruned_after_it(in_background, tmp_path):
    saver = Saver(tmp_path, keep=1)
    saver.save(1)
    (tmp_path / "checkpoints" / "step-00000002.partial").touch()  # where the save needs a folder
    for step in (2, 3):
        saver.save(step, in_background=in_background)
    saver.checkpointer.wait()
    assert (Run(tmp_path).saved_steps(), saver.events) == ([1], [("save", 1)])
    with pytest.raises(RunError, match=r"save the checkpoint .*step-00000002"):
        saver.world.raise_failures()


def test_only_the_writer_touches_the_folder(tmp_path):
    (tmp_path / "best.safetensors").write_bytes(b"the writer's")
    saver = Saver(tmp_path, is_writer=False)
    saver.checkpointer.rewind(has_best=False)
    saver.save_best(1.0)
    saver.save(1)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the writer's"] and not saver.events


@pytest.mark.parametrize("kept", [{"keep": 10**6}, {"keep": 1, "keep_forever": True}])
def test_a_save_does_as_much_however_many_checkpoints_are_kept(kept, tmp_path, monkeypatch):
    saver, calls, counts = Saver(tmp_path, kept["keep"]), [], []
    saver.checkpointer.spare(sparing := Sparing({"skip": 1}))
    sparing.note("skip", 0)
    for module, name in ((os, "stat"), (os, "listdir"), (os, "scandir"), (os, "open"), (io, "open")):
        monkeypatch.setattr(module, name, functools.partial(count_call, calls, getattr(module, name)))
    for step in range(1, 40):
        calls.clear()
        saver.save(step, keep_forever=kept.get("keep_forever", False))
        counts.append(len(calls))
    assert len(Run(tmp_path).checkpoints()) == 39 and len(set(counts[2:])) == 1


def test_what_nfs_leaves_of_an_open_file_is_cleared_later_and_a_stranger_s_file_stays(tmp_path):
    saver, root = Saver(tmp_path, keep=1), tmp_path / "checkpoints"
    for step, name in ((1, ".nfs0001"), (2, "notes.txt")):
        saver.save(step)
        (Run(tmp_path).checkpoints()[-1] / name).touch()
    saver.save(3)
    next(root.glob("*/.nfs0001")).unlink()
    saver.save(4)
    assert [[path.name for path in folder.iterdir()] for folder in root.glob("left-*")] == [["notes.txt"]]


def test_on_sagemaker_a_checkpoint_stays_until_a_newer_one_has_arrived(tmp_path):
    def mark(step, state):
        for path in list((tmp_path / "checkpoints" / f"step-{step:08d}").glob("*[ns]")):
            path.with_name(f"{path.name}.sagemaker-{state}").touch()

    saver = Saver(tmp_path, keep=1)
    for step, state in ((1, "uploaded"), (2, "uploading"), (3, "uploading"), (4, "uploading")):
        saver.save(step)
        mark(step, state)
    assert Run(tmp_path).saved_steps() == [1, 2, 4]
    mark(4, "uploaded")
    saver.save(5)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000004", "step-00000005"]
