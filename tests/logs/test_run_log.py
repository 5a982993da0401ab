"""The logs of a run folder: what is written, and what a resume takes back."""

import contextlib
import math
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import Run, lines
from samestep import RunError
from samestep.checkpoint.storage import open_storage
from samestep.fileio.json_lines import JsonLines
from samestep.logs.run_log import RunLog, write_failure_summary
from samestep.logs.settings import LogSettings
from thread_world import one_process


@contextlib.contextmanager
def open_log(path, observer=None, world=None, is_writer=True, **settings):
    world = world or one_process()
    with open_storage(str(path), None, 60, one_process(), to_write=is_writer, on_every_host=True) as storage:
        yield RunLog(storage.folder, LogSettings(**settings), observer, world, storage.ownership)


def write_steps(log, steps):
    """As the loop does: what a step logs itself has the number of the steps before it."""
    for step in steps:
        log.media({("histogram", "weights"): {"counts": [step]}}, "train", step - 1)
        log.event("skipped_step", step)
        if step % 2 == 0:
            log.metrics("train", step, 8 * step, {"loss": 1 / step})
        if step % 3 == 0:
            log.metrics("val", step, 8 * step, {"loss": 2 / step})
            log.media({("histogram", "errors"): {"counts": [step]}}, "val", step)


@given(st.integers(0, 9), st.integers(0, 4), st.sampled_from([b"", b'{"step": 1', b"\0\0\0\0"]))
def test_after_a_kill_and_a_resume_no_line_is_missing_or_repeated(tmp_path_factory, saved, lost, torn):
    whole, broken = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("broken")
    with open_log(whole) as log:
        log.rewind({}, 0, {}, 0)
        write_steps(log, range(1, 15))
    with open_log(broken) as log:
        log.rewind({}, 0, {}, 0)
        write_steps(log, range(1, saved + 1))
        offset = log.events_offset()
        log.event("save", saved)
        write_steps(log, range(saved + 1, saved + lost + 1))
    for path in broken.glob("*.jsonl"):
        path.write_bytes(path.read_bytes() + torn)
    with open_log(broken) as log:
        log.rewind({}, saved, {"train": saved // 2 * 2, "val": saved // 3 * 3}, offset)
        write_steps(log, range(saved + 1, 15))
    for name in ("metrics.jsonl", "histograms.jsonl"):
        assert (broken / name).read_bytes() == (whole / name).read_bytes()
    assert [event["step"] for event in Run(broken).events("skipped_step")] == list(range(1, 15))
    assert len(Run(broken).events("save")) == 1  # the run's history stays


def test_a_line_is_strict_json_and_the_observer_gets_the_values_themselves(tmp_path):
    heard = []
    with open_log(tmp_path, heard.append, axis="samples") as log:
        log.metrics("val", 3, 24, {"loss": 0.5, "psnr": math.inf})
    assert Run(tmp_path).metrics() == [{"step": 3, "split": "val", "samples_seen": 24, "loss": 0.5, "psnr": None}]
    assert heard == [{"event": "val", "step": 3, "values": {"loss": 0.5, "psnr": math.inf}}]


@pytest.mark.parametrize(("status", "event"), [("finished", "finish"), ("interrupted", "stop"), ("failed", "failure")])
def test_the_summary_is_written_then_published_then_told_and_a_resume_removes_it(status, event, tmp_path):
    summary, order = {"status": status, "step": 4, "reason": None}, []
    with open_log(tmp_path, lambda news: order.append(news["event"])) as log:
        log.rewind({}, 0, {}, 0)
        log.end(summary, publish=lambda: order.append(Run(tmp_path).summary()))
    assert order == [summary, "end"] and [line["event"] for line in lines(tmp_path / "events.jsonl")] == [event]
    with open_log(tmp_path) as log:
        log.rewind({}, 4, {}, 0)
    assert not (tmp_path / "summary.json").exists()


def test_an_end_that_could_not_be_published_is_not_told(tmp_path):
    world, heard = one_process(), []
    with open_log(tmp_path, heard.append, world) as log:
        log.end({"status": "finished", "step": 4, "reason": None}, publish=lambda: 1 / 0)
    assert world.has_failed and not heard


def test_a_line_of_which_the_disk_took_only_a_part_does_not_spoil_the_next(tmp_path):
    log, limits = JsonLines(tmp_path / "log"), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.append({"step": 1})
    with pytest.raises(OSError, match="too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (log.size() + 5, limits[1]))
            log.append({"step": 2})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.append({"step": 3})
    log.close()
    assert lines(tmp_path / "log") == [{"step": 1}, {"step": 3}]


def test_a_failure_to_write_is_deferred_and_names_the_folder(tmp_path):
    with open_log(tmp_path, world=(world := one_process())) as log:
        (tmp_path / "metrics.jsonl").mkdir()
        write_steps(log, [2])
    with pytest.raises(RunError, match=f"write to {tmp_path}"):
        world.raise_failures()


def test_only_the_writer_touches_the_folder(tmp_path):
    with open_log(tmp_path, world=one_process(1, 2), is_writer=False) as log:
        log.rewind({}, 0, {}, 0)
        write_steps(log, range(1, 7))
        log.end({"status": "finished", "step": 6, "reason": None}, publish=pytest.fail)
    assert not list(tmp_path.iterdir())


def test_a_killed_writer_s_summary_is_made_up_but_none_is_replaced(tmp_path):
    with open_log(tmp_path) as log:
        write_steps(log, range(1, 6))
    for reason in ("Rank 0 was killed", "another reason"):
        write_failure_summary(tmp_path, reason)
    assert {"status": "failed", "step": 4, "reason": "Rank 0 was killed"}.items() <= Run(tmp_path).summary().items()
