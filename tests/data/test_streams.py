"""Iterable data sets. `test_same_bits.py` has them on several processes."""

import os

import pytest
import torch

import samestep
from harness import Run
from in_stages import result, run_all
from tasks import sampled, sharded
from tasks.sampled import ByWorker, Failing, Numbers, Plain, Shifted, Sized, Stateful, fit, noisy


@pytest.mark.parametrize("kind", [Plain, ByWorker, Stateful])
def test_a_pass_has_each_sample_once_and_so_has_validation(kind, tmp_path):
    seen = fit(tmp_path, kind(100), job={"val": kind(64), "test": kind(33)}, steps=20).samples()
    assert sorted(seen[:100]) == sorted(seen[100:]) == list(range(100))
    assert Run(tmp_path).summary()["test"]["count"] == 33
    values = Run(tmp_path).summary()["val"]
    assert (values["count"], values["total"]) == (64, sum(range(64)))


@pytest.mark.parametrize("name", sharded.STREAMS)
def test_the_streams_of_webdataset_and_datasets_split_themselves_and_resume(name, written, tmp_path, capsys):
    def train(out, stop_at=None):
        job, _ = sharded.STREAMS[name](written)
        return fit(tmp_path / out, job.pop("train"), stop_at, job, steps=10, batch_size=19).samples()

    seen = train("whole")
    assert sorted(seen[:95]) == sorted(seen[95:]) == list(range(95)) and " lanes." in capsys.readouterr().out
    assert train("resumed", 3) + train("resumed", 7) + train("resumed") == seen


def test_with_a_length_a_stream_has_epochs(tmp_path):
    assert fit(tmp_path, Sized(25), epochs=2).samples() == [*range(20)] * 2


def test_a_resume_uses_the_stream_s_state_or_says_what_it_reads_through(tmp_path, capsys):
    fit(tmp_path / "own", Stateful(500), stop_at=20, steps=21, lanes=1)
    Stateful.reads.clear()
    assert fit(tmp_path / "own", Stateful(500), steps=21, lanes=1).samples() == list(range(200, 210))
    assert min(Stateful.reads) == 192 and "Reading through" not in capsys.readouterr().out
    fit(tmp_path / "none", Plain(500), stop_at=20, steps=21)
    assert fit(tmp_path / "none", Plain(500), steps=21).samples() == list(range(200, 210))
    assert "Reading through about 192 samples" in capsys.readouterr().out


def test_a_stream_goes_on_from_the_samples_seen_with_another_batch_size(tmp_path):
    seen = fit(tmp_path, ByWorker(100), stop_at=4, steps=7).samples()
    seen += fit(tmp_path, ByWorker(100), steps=7, batch_size=20, accept_changes=True).samples()
    assert sorted(seen) == list(range(100))


def test_a_stream_that_has_changed_is_noticed_on_resuming(tmp_path):
    fit(tmp_path, Shifted(0), stop_at=5, steps=9)
    with pytest.raises(samestep.InputError, match="The stream has changed"):
        fit(tmp_path, Shifted(1), steps=9)
    assert fit(tmp_path, Shifted(0), steps=9).samples() == list(range(50, 90))


class Forgetful(Stateful):
    def load_state_dict(self, state):
        raise IndexError


def test_a_stream_that_cannot_load_its_state_is_read_through(tmp_path):
    fit(tmp_path, Forgetful(100), stop_at=5, steps=6, lanes=1)
    assert fit(tmp_path, Forgetful(100), steps=6, lanes=1).samples() == list(range(50, 60))


class Unseeded(Plain):
    def __iter__(self):
        return (noisy(os.urandom(1)[0]) for _ in range(self.length))


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (Plain(50), {}, "set `steps`"),
        (Plain(50), {"steps": 5, "log": {"every": "1 epoch"}}, "log.every: .* in steps or samples"),
        (Plain(5), {"steps": 5}, "fewer samples than one batch"),
        (Plain(0), {"steps": 5}, "gives no sample"),
        (Plain(50), {"steps": 5, "shuffle": {"block": 5}}, "has its own order"),
        (Numbers(50), {"job": {"val": Unseeded(40)}}, "other samples each time"),
        (iter([1, 2]), {"steps": 5}, "read it again"),
        (torch.utils.data.DataLoader(range(3)), {}, "not a loader"),
    ],
)
def test_what_cannot_work_is_refused(train, settings, message, tmp_path):
    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, train, **settings)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_s_error_is_never_taken_for_its_end(workers, tmp_path):
    with pytest.raises(samestep.RunError, match=r"(?s)near sample 64 of lane 0.*connection was reset"):
        fit(tmp_path, Failing(70), steps=20, workers=workers, bad_samples="skip")


def test_all_processes_refuse_a_stream_that_was_built_for_a_rank_and_stop_for_one_that_fails(tmp_path):
    run_all(sampled, sampled.FAULTY, tmp_path, tmp_path, 2)
    for name, message in (("by_rank", "other samples on rank 1"), ("failing", "connection was reset")):
        with pytest.raises(AssertionError, match=message):
            result(tmp_path, name)
