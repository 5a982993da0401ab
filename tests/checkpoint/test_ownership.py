"""A run folder, on a disk or at a URL, that changes under its run."""

import os
import shutil
import threading
import uuid

import fsspec
import pytest

import samestep
from harness import NOISY, Run, assert_same_bits
from samestep.checkpoint import lock, remote
from small_tasks import DATA, Fit

CONFIG = {"steps": 12, "batch_size": 4, "workers": 0, "log": {"every": 1}, "eval": {"every": 2}}
CONFIG |= {"checkpoint": {"every": 4}}


def trainer(out, observer=None, **more):
    return samestep.Trainer(samestep.Job(Fit(), DATA, DATA[:4], observer=observer), CONFIG | more, out)


def begin(out, steps=6, **more):
    running = trainer(out, **more).steps()
    for _ in range(steps):
        next(running)
    for thread in threading.enumerate():
        if thread.name in ("samestep-save", "samestep-mirror"):
            thread.join()
    return running


def contents(place):
    system, root = fsspec.url_to_fs(str(place))
    return {name: system.cat_file(name) for name in system.find(root)}


def resume_rescued(running, tmp_path):
    with pytest.raises(samestep.RunError, match="nothing more was written there") as caught:
        list(running)
    (rescued,) = tmp_path.glob("*-rescued-*")
    assert str(caught.value).endswith(f"--out {rescued}")
    assert trainer(rescued).fit()["status"] == "finished"
    return Run(rescued)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    trainer(out := tmp_path_factory.mktemp("whole")).fit()
    return Run(out)


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(remote, "_DOUBT_SECONDS", 0)
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.mark.parametrize("steps", [1, 6, 11])
@pytest.mark.parametrize("fate", ["deleted", "moved", "taken"])
def test_a_run_that_loses_its_folder_writes_nothing_there_and_is_saved_beside_it(fate, steps, whole, tmp_path):
    running = begin(out := tmp_path / "runs", steps)
    out.rename(tmp_path / "moved") if fate == "moved" else shutil.rmtree(out)
    if fate == "taken":
        trainer(out, seed=1, steps=2).fit()
    before = contents(out) | contents(tmp_path / "moved")
    assert_same_bits(resume_rescued(running, tmp_path), whole)
    assert contents(out) | contents(tmp_path / "moved") == before and out.exists() == (fate == "taken")


def test_a_link_that_is_turned_to_another_run_is_not_followed(whole, tmp_path):
    (tmp_path / "first").mkdir()
    (link := tmp_path / "latest").symlink_to("first")
    running = begin(link)
    trainer(tmp_path / "second", seed=1, steps=2).fit()
    link.unlink(), link.symlink_to("second")
    before = contents(tmp_path / "second")
    assert_same_bits(resume_rescued(running, tmp_path), whole)
    assert contents(tmp_path / "second") == before


@pytest.mark.parametrize("pattern", ["*", "*.jsonl", "checkpoints", "*.safetensors"])
def test_files_that_are_deleted_from_a_folder_that_is_still_ours_are_put_back(pattern, whole, tmp_path):
    running = begin(tmp_path)
    for path in list(tmp_path.glob(pattern)):
        if path.name != lock.LOCK_FILE:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    list(running)
    assert_same_bits(Run(tmp_path), whole)
    assert (tmp_path / "config.yaml").exists() and Run(tmp_path).saved_steps()[-1] == 12


def test_a_folder_that_is_deleted_after_the_last_save_is_no_success(whole, tmp_path):
    def delete(event):
        if event["event"] == "end":
            shutil.rmtree(tmp_path / "run", ignore_errors=True)

    assert_same_bits(resume_rescued(trainer(tmp_path / "run", delete).steps(), tmp_path), whole)


def test_several_processes_stop_together_and_are_not_restarted(new_run, unbroken, tmp_path):
    run = new_run(config := {**NOISY, "bitwise": True})
    command = run.start("--max-restarts", 2, nproc=2, env={"FAULT": "loss:4:0:pause", "FAULT_ONCE": tmp_path / "once"})
    command.wait_for((tmp_path / "paused").exists)
    shutil.rmtree(run.out)
    (tmp_path / "paused").unlink()
    assert "Restarting" not in command.expect_error(1, "was deleted", "To go on, give --out").output
    assert_same_bits(Run(next(tmp_path.glob("run-rescued-*")), run.config).train(), unbroken(config))


@pytest.mark.parametrize("fate", ["deleted", "taken"])
def test_a_run_that_loses_its_url_writes_nothing_there_and_is_saved_on_the_disk(fate, url, whole, tmp_path):
    running = begin(url)
    system, root = fsspec.url_to_fs(url)
    system.rm(root, recursive=True)
    if fate == "taken":
        trainer(url, seed=1, steps=2).fit()
    before = contents(url)
    assert_same_bits(resume_rescued(running, tmp_path), whole)
    assert contents(url) == before


@pytest.mark.parametrize("is_mirror", [False, True])
def test_files_that_are_deleted_at_a_url_are_sent_again(is_mirror, url, whole, tmp_path):
    running = begin(tmp_path / "run", checkpoint={"every": 4, "mirror": url}) if is_mirror else begin(url)
    system, root = fsspec.url_to_fs(url)
    system.rm([f"{root}/config.yaml", f"{root}/checkpoints"], recursive=True)
    list(running)
    system.get(root, str(tmp_path / "copy"), recursive=True)
    assert_same_bits(Run(tmp_path / "copy"), whole)
    assert (tmp_path / "copy/config.yaml").exists() and Run(tmp_path / "copy").saved_steps()[-1] == 12


def test_a_mirror_that_another_job_has_taken_is_left_alone(url, tmp_path, caplog):
    running = begin(tmp_path / "first", checkpoint={"every": 4, "mirror": url})
    trainer(tmp_path / "second", checkpoint={"mirror": url}).fit(stop_at=7)
    before = contents(url)
    list(running)
    assert contents(url) == before and Run(tmp_path / "first").events("mirror_failure")


def test_the_lock_s_token_is_flushed_for_other_hosts_to_read(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.pread(descriptor, 400, 0)))
    (held := lock.FolderLock(tmp_path)).acquire("this job")
    held.release()
    assert b"this job" in flushed[0]
