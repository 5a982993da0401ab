"""From the results of updates to train lines, and to the record of what was skipped."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep import RunError
from samestep.data.reading import BadSample
from samestep.engine.gradients import MicroBatchLoss
from samestep.engine.metrics import TrainMetrics
from samestep.engine.progress import Progress
from samestep.engine.scale import LossScaleResult
from samestep.engine.skips import SkippedSamples, SkippedUpdates
from samestep.engine.update import UpdateResult
from samestep.parallel import tree
from thread_world import on_ranks, one_process


class Rank:
    """One process's metrics. The micro-batch at position n holds the samples 10n and 10n + 1."""

    def __init__(self, world=None, phases=("main",), progress=None):
        self.world, self.progress, self.events = world or one_process(), progress or Progress(), []
        self.skipped = SkippedUpdates(self.progress, self.world, self.log_event)
        self.metrics = TrainMetrics(list(phases), self.progress, self.world, self.skipped)

    def log_event(self, kind, step, **details):
        self.events.append({"event": kind, "step": step, **details})

    def result(self, pairs, phase="main", norm=1.0, lr=0.1, **changes):
        """`pairs` has the loss and the weight of every process's micro-batches."""
        own = tree.share(len(pairs), self.world.rank, self.world.size)
        weight, weighted_loss = sum(w for _, w in pairs), sum(loss * w for loss, w in pairs if w)
        return UpdateResult(
            step=self.progress.step,
            phase=phase,
            ok=weight > 0 and math.isfinite(weighted_loss + norm),
            weight=weight,
            weighted_loss=weighted_loss,
            grad_norms={"grad_norm": norm},
            loss_scale=None,
            latest_values={"lr": lr},
            losses=[MicroBatchLoss(n, [10 * n, 10 * n + 1], pairs[n][1], {"loss": pairs[n][0]}) for n in own],
            had_gradient=True,
        )._replace(**changes)

    def step(self, *results):
        self.progress.step += 1
        self.metrics.add(list(results))

    def train(self, *steps):
        for pairs in steps:
            self.step(self.result(pairs))
        return self


GOOD, BAD = [(1.0, 2), (3.0, 2)], [(1.0, 2), (math.nan, 2)]
micro_batches = st.tuples(st.floats(1e-3, 1e6), st.sampled_from([0.1, 1, 3, 1000]))
runs = st.lists(st.lists(micro_batches, min_size=5, max_size=5), min_size=1, max_size=4)


@given(runs, st.integers(2, 6))
def test_a_line_is_the_weighted_mean_with_the_same_bits_on_any_number_of_processes(steps, processes):
    alone = Rank().train(*steps).metrics.take_values()
    losses, weights = np.reshape(steps, (-1, 2)).T
    assert alone == pytest.approx({"loss": np.average(losses, weights=weights), "lr": 0.1, "grad_norm": 1}, rel=1e-12)
    assert on_ranks(processes, lambda world: Rank(world).train(*steps).metrics.take_values()) == [alone] * processes


@given(runs, runs, st.integers(1, 3), st.integers(1, 3))
def test_a_line_keeps_its_bits_across_a_resume_on_other_processes(earlier, later, before, after):
    def save(world):
        rank = Rank(world).train(*earlier)
        return rank.progress.state_dict(rank.metrics.all_unlogged_sums())

    def resume(world):
        own = tree.share(5, world.rank, world.size)
        progress = Progress.from_state_dict(copy.deepcopy(stored), own.__contains__)
        return Rank(world, progress=progress).train(*later).metrics.take_values()

    stored = on_ranks(before, save)[0]
    assert on_ranks(after, resume)[0] == Rank().train(*earlier, *later).metrics.take_values()


def test_a_line_covers_the_updates_made_since_the_last_and_has_the_latest_rate():
    rank = Rank().train([(100.0, 1)])
    rank.metrics.take_values()
    rank.step(rank.result(GOOD, norm=2.0, lr=0.5))
    rank.step(rank.result(BAD, norm=50.0, lr=0.4))
    rank.step(rank.result([(5.0, 2)], norm=4.0, lr=0.3))
    assert rank.metrics.take_values() == {"loss": 3.0, "lr": 0.3, "grad_norm": 3.0}
    assert rank.train(BAD).metrics.take_values() == {"loss": None, "lr": 0.1}


def test_phases_are_named_in_a_line_and_their_losses_add_up():
    rank = Rank(phases=("critic", "generator"))
    rank.step(rank.result(GOOD, "critic", lr=0.5), rank.result([(7.0, 1)], "generator"))
    wanted = {"loss": 9, "critic/loss": 2, "generator/loss": 7, "lr": 0.5, "critic/lr": 0.5, "generator/lr": 0.1}
    assert wanted.items() <= rank.metrics.take_values().items() and rank.metrics.latest_loss == 9


def test_a_logged_value_that_is_not_finite_spoils_no_other():
    rank = Rank()
    rank.step(rank.result([(2.0, 1)], losses=[MicroBatchLoss(0, [0], 1, {"loss": 2.0, "psnr": math.inf})]))
    line = rank.metrics.take_values()
    assert line["loss"] == 2 and not math.isfinite(line["psnr"]) and not rank.events


@pytest.mark.parametrize(
    ("pairs", "changes", "cause", "samples"),
    [
        ([(1.0, 2), (math.nan, 0), (math.inf, 2)], {}, "loss", [20, 21]),
        ([(1.0, 2), (1.0, 0), (1.0, 2)], {"norm": math.nan}, "gradient", [0, 1, 20, 21]),
        (GOOD, {"ok": False}, "buffer", [0, 1, 10, 11]),
    ],
)
def test_a_skipped_update_names_its_cause_and_the_samples_of_any_process(pairs, changes, cause, samples):
    def steps(world):
        rank = Rank(world).train(GOOD)
        rank.step(rank.result(pairs, **changes))
        return rank.events, rank.progress.skipped_updates

    event = {"event": "skipped_step", "step": 2, "phase": "main", "reason": f"non-finite {cause}", "samples": samples}
    assert on_ranks(3, steps) == [([event], 1)] * 3


def test_a_lower_loss_scale_and_a_step_of_weight_0_are_no_faults():
    rank, lowered = Rank(), LossScaleResult(torch.tensor(512.0), torch.tensor(True))
    for _ in range(12):
        rank.step(rank.result(GOOD, norm=math.inf, loss_scale=lowered))
        rank.train([(math.nan, 0)])
    assert [(event["event"], event["loss_scale"]) for event in rank.events] == [("loss_scale", 512)] * 12
    assert rank.progress.skipped_updates == 0 and not rank.skipped.is_recent


def test_ten_skips_in_a_row_end_the_run_and_a_good_update_starts_the_count_again():
    rank = Rank().train(*[BAD] * 9)
    assert rank.skipped.is_recent and not rank.train(GOOD).skipped.is_recent
    rank.train(*[BAD] * 9)
    with pytest.raises(RunError, match=r"10 updates in a row.*step 20"):
        rank.train(BAD)


def test_one_phase_s_good_updates_do_not_excuse_another_s_skips():
    rank = Rank(phases=("critic", "generator"))
    with pytest.raises(RunError, match="phase 'critic'"):
        for _ in range(10):
            rank.step(rank.result(BAD, "critic"), rank.result(GOOD, "generator"))


def test_a_run_has_learnt_something_if_one_update_was_made():
    Rank().train(BAD, GOOD, BAD).skipped.check_something_was_learnt()
    with pytest.raises(RunError, match="Every update"):
        Rank().train(BAD, BAD).skipped.check_something_was_learnt()


def skip_samples(rank, numbers, dataset="training", length=1000, max_share=0.02):
    """With a new record each time, as after a resume."""
    samples = [BadSample(dataset, number, f"/data/{number}.png", "truncated") for number in numbers]
    SkippedSamples(rank.progress, rank.world, rank.log_event, max_share).add(samples, {dataset: length}, 1)


def test_an_unreadable_sample_is_logged_once_for_each_data_set():
    rank = Rank()
    skip_samples(rank, [4, 7, 4])
    skip_samples(rank, [7, 9])
    skip_samples(rank, [4], "validation")
    wanted = [("training", 4), ("training", 7), ("training", 9), ("validation", 4)]
    assert [(event["dataset"], event["index"]) for event in rank.events] == wanted
    assert (rank.events[1]["file"], rank.events[1]["reason"]) == ("/data/7.png", "truncated")


@pytest.mark.parametrize(("length", "allowed"), [(50, 10), (1000, 20), (1049, 20), (1050, 21)])
def test_ten_unreadable_samples_are_allowed_or_else_a_share(length, allowed):
    rank = Rank()
    skip_samples(rank, range(allowed), length=length)
    with pytest.raises(RunError, match=f"{allowed + 1} of the {length} training samples"):
        skip_samples(rank, [allowed], length=length)


def test_warnings_end_but_events_do_not(caplog):
    skip_samples(rank := Rank(), range(50), max_share=1)
    assert (len(rank.events), len(caplog.messages)) == (50, 20) and "only in events.jsonl" in caplog.messages[-1]
