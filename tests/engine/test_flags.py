"""What all processes act on at the same step, and at which steps things are due."""

import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep import InputError
from samestep.config.schema import Config
from samestep.engine.flags import Intervals, StepFlags
from samestep.processes import stop_request
from samestep.units import RunSize
from thread_world import on_ranks, one_process

SIZE = RunSize(8, 10, 40)


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("samestep.engine.flags.time", clock)
    return clock


def test_a_flag_of_one_process_is_taken_once_by_each():
    def steps(world):
        pending = [world.rank == 2, False]
        flags = StepFlags(world, has_reports=lambda: pending.pop(0))
        flags.all_reduce()
        flags.all_reduce()  # as with a second phase, which must not lower it
        return flags.take("reports"), flags.take("reports"), flags.stop_reason

    assert on_ranks(3, steps) == [(True, False, None)] * 3


def test_one_process_s_time_limit_stops_all_at_the_next_sum(clock):
    def steps(world):
        flags = StepFlags(world, deadline=-1 if world.rank == 1 else 1)
        before = flags.stop_reason
        flags.all_reduce()
        return before, flags.stop_reason

    assert on_ranks(3, steps) == [(None, "the time limit")] * 3


def test_a_signal_counts_from_the_next_sum_and_is_named_before_the_time_limit(clock, monkeypatch):
    flags = StepFlags(one_process(), deadline=-1)
    monkeypatch.setattr(stop_request, "signal_name", "SIGUSR1")
    assert flags.stop_reason is None
    flags.all_reduce()
    assert flags.stop_reason == "SIGUSR1"


def test_a_deferred_error_is_raised_on_all_with_its_kind_and_its_rank():
    def steps(world):
        if world.rank == 1:
            world.hold_failure(InputError("no such file"))
        with pytest.raises(InputError) as raised:
            StepFlags(world).all_reduce()
        return str(raised.value)

    assert on_ranks(3, steps) == ["Rank 1: no such file", "no such file", "Rank 1: no such file"]


@pytest.mark.parametrize("overdue", [0, 1])
def test_only_rank_0_s_clock_makes_a_save_due(overdue, clock):
    def steps(world):
        flags = StepFlags(world, timers={"save": 0 if world.rank == overdue else 60})
        flags.all_reduce()
        return flags.take("save")

    assert on_ranks(2, steps) == [overdue == 0] * 2


def due_steps(name, clock, **settings):
    """Each step takes 25 seconds."""
    intervals, due = Intervals(Config(**settings), SIZE), []
    flags = StepFlags(one_process(), timers=intervals.timers)
    for step in range(1, 41):
        clock.now += 25
        flags.all_reduce()
        due += [step] * intervals.is_due(name, step, flags)
    return due


@pytest.mark.parametrize(
    ("every", "steps"), [(7, 7), ("1 epoch", 10), ("24 samples", 3), ("50%", 20), ("1 minute", 3), ("2 minutes", 5)]
)
def test_intervals_in_each_unit(every, steps, clock):
    wanted = list(range(steps, 41, steps))
    assert due_steps("log", clock, log={"every": every}) == wanted
    assert due_steps("save", clock, checkpoint={"every": every}) == wanted
    assert due_steps("keep", clock, checkpoint={"keep_every": every}) == wanted


def test_by_default_no_checkpoint_is_kept_forever(clock):
    assert due_steps("keep", clock) == []


@given(st.dictionaries(st.integers(0, 40), st.integers(1, 12), max_size=4))
def test_the_evaluation_rule_that_began_last_applies(rules):
    config = Config(eval={"every": [{"after": after, "every": every} for after, every in rules.items()]})
    every, wanted = None, []
    for step in range(41):
        every = rules.get(step, every)
        wanted.append(step > 0 and every is not None and step % every == 0)
    assert list(map(Intervals(config, SIZE).evaluates_at, range(41))) == wanted
