"""P5: signals, time limits, and ranks that die or hang."""

import os
import signal
import time

import psutil
import pytest

from harness import NOISY, assert_same_bits, wait_until

BITWISE = {**NOISY, "bitwise": True}


def paused(run, *arguments, place="loss:4:0", nproc=2):
    """A job in which one rank waits at a known place."""
    command = run.start(*arguments, nproc=nproc, env={"FAULT": f"{place}:pause", "FAULT_ONCE": run.out.parent / "once"})
    return command.wait_for((run.out.parent / "paused").exists)


def go_on(run):
    (run.out.parent / "paused").unlink()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("nproc", "fault"),
    [
        (1, "loss:4:0:SIGINT"),
        (1, "loss:4:0:group-SIGTERM"),
        (2, "loss:4:0:group-SIGINT"),
        (2, "loss:4:0:group-SIGHUP"),
        (3, "loss:4:2:SIGUSR1"),
        (3, "loss:4:1:group-SIGUSR1"),
    ],
)
def test_a_signal_stops_all_ranks_at_one_step(nproc, fault, new_run, unbroken, tmp_path):
    run = new_run(BITWISE, workers=1)
    command = run.start(nproc=nproc, env={"FAULT": fault, "FAULT_ONCE": tmp_path / "once"}).expect(
        75, "Stopped at step 5"
    )
    assert "Error" not in command.output
    assert (run.summary()["status"], run.saved_steps()) == ("interrupted", [5])
    assert_same_bits(run.train(), unbroken(BITWISE))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_the_launcher_passes_a_signal_on(number, new_run):
    run = new_run(BITWISE, steps=10**6)
    command = run.start("--max-restarts", 2, nproc=2).wait_for(run.metrics)
    os.kill(command.pid, number)
    assert "Restarting" not in command.expect(75).output
    assert run.saved_steps() == [run.summary()["step"]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("step", [8, 12])
def test_a_signal_cuts_an_evaluation_short_and_the_resume_does_it(step, new_run, unbroken):
    settings = {"workers": 1, "options": {"val": 200}}
    run = new_run(BITWISE, **settings).train(nproc=2, env={"FAULT": f"evaluate:{step}:1:SIGTERM"}, status=75)
    assert (run.summary()["step"], run.metrics("val")[-1]["step"]) == (step, step - 4)
    assert_same_bits(run.train(), unbroken(BITWISE, **settings))


def test_a_signal_during_build_stops_before_the_first_step(new_run, unbroken):
    run = new_run(BITWISE).train(nproc=2, env={"FAULT": "build:0:1:SIGTERM"}, status=75)
    assert run.saved_steps() == [0]
    assert_same_bits(run.train(), unbroken(BITWISE))


def test_the_time_limit(new_run):
    run = new_run(NOISY, steps=10**6, time_limit="3 seconds", checkpoint={"every": "0.002 minutes", "keep": 2})
    run.start(nproc=2).expect(75, "by the time limit")
    assert run.saved_steps()[-1] == run.summary()["step"] and len(run.saved_steps()) <= 2


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_second_interrupt_ends_at_once(nproc, new_run):
    run = new_run(NOISY, workers=1)
    command = paused(run, nproc=nproc)
    wait_until(lambda: os.killpg(command.pid, signal.SIGINT) or "second interrupt" in command.output)
    command.expect(1)


@pytest.mark.parametrize("nproc", [1, 2])
def test_an_interrupt_that_a_wrapper_passes_on_again_still_saves(nproc, new_run):
    run = new_run(NOISY)
    command = paused(run, nproc=nproc)
    os.killpg(command.pid, signal.SIGINT)
    time.sleep(0.1)  # or the kernel would merge the two
    os.kill(command.pid, signal.SIGINT)
    go_on(run)
    command.expect(75, "Stopped at step 5")
    assert run.saved_steps() == [5]


def test_nothing_outlives_the_launcher(new_run, unbroken):
    run = new_run(BITWISE, workers=1, checkpoint={"every": 3})
    command = paused(run)
    assert len(command.processes()) >= 5
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.processes(), 1)
    assert_same_bits(run.train(), unbroken(BITWISE))  # and the dead job's lock is no obstacle


def test_a_second_job_on_the_folder_is_refused(new_run, unbroken):
    run = new_run(BITWISE)
    first = paused(run)
    run.start(nproc=2).expect_error(2, "is in use by another job")
    go_on(run)
    first.expect(0)
    assert_same_bits(run, unbroken(BITWISE))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("rank", [0, 2])
def test_a_dead_rank_is_named(rank, new_run):
    run = new_run(NOISY, workers=1)
    command = paused(run, place=f"loss:4:{rank}", nproc=3)
    psutil.wait_procs(command.ranks(), timeout=1.2)  # long enough for a heartbeat
    command.ranks()[rank].kill()
    command.expect_error(1, f"Rank {rank} was killed by SIGKILL", "computing step 5", "faults.py")
    assert run.summary()["status"] == "failed" and f"Rank {rank}" in run.summary()["reason"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("nproc", "place"), [(1, "loss:4:0"), (3, "loss:4:1"), (2, "evaluate:4:1")])
def test_a_stuck_rank_is_named(nproc, place, new_run):
    run = new_run(NOISY, timeout=3)
    command = run.start(nproc=nproc, env={"FAULT": f"{place}:hang"})
    command.expect_error(1, f"Rank {place[-1]} is stuck", "3 seconds", "faults.py", f"in {place.partition(':')[0]}")
    assert run.summary()["status"] == "failed"


def test_a_frozen_rank_is_named(new_run):
    run = new_run(NOISY, timeout=3)
    run.start(nproc=2, env={"FAULT": "loss:4:1:SIGSTOP"}).expect_error(1, "Rank 1 does not answer", "last seen")


@pytest.mark.slow
def test_an_idle_rank_waits_longer_than_the_timeout_for_one_that_works(new_run):
    """Rank 1 is through with its share at once. Rank 0 takes 5 seconds over its ten micro-batches."""
    run = new_run(NOISY, timeout=3, steps=1, batch_size=40, micro_batch_size=2)
    run.train(nproc=2, env={"SLOW_LOSS": 0.5, "SLOW_RANK": 0})
    assert run.summary()["status"] == "finished" and run.events("speed")[-1]["seconds"]["compute"] >= 5


def test_a_dead_loader_worker_is_an_error(new_run):
    run = new_run(NOISY, steps=10**6, workers=1, eval={"every": None})
    command = run.start(nproc=2).wait_for(run.metrics)
    command.ranks()[1].children()[0].kill()
    command.expect(1, "worker")
    assert run.summary()["status"] == "failed"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("fault", ["loss:7:1:SIGKILL", "loss:7:0:raise", "loss:7:1:hang"])
def test_a_restart_goes_on_from_the_last_checkpoint(fault, new_run, unbroken, tmp_path):
    run = new_run(BITWISE, checkpoint={"every": 3}, timeout=4)
    command = run.start("--max-restarts", 1, nproc=2, env={"FAULT": fault, "FAULT_ONCE": tmp_path / "once"})
    command.expect(0, "restart 1 of 1", "Resuming from step")
    assert_same_bits(run, unbroken(BITWISE))


def test_restarts_run_out_and_bad_input_gets_none(new_run):
    command = new_run(NOISY).start("--max-restarts", 2, env={"FAULT": "loss:1:0:SIGKILL"}).expect(1)
    assert command.output.count("was killed by SIGKILL") == 3
    new_run(NOISY, "other").start("--max-restarts", 2, "batch_size=500", nproc=2).expect_error(2, "only 95 samples")


@pytest.mark.parametrize("fault", ["loss:2:*:raise", "loss:2:2:raise", "evaluate:4:1:raise", "build:0:1:raise"])
def test_a_fault_in_the_user_s_code_keeps_its_traceback_once(fault, new_run):
    command = (
        new_run(NOISY, bitwise=True).start(nproc=3, env={"FAULT": fault}).expect(1, "ZeroDivisionError", "noisy.py")
    )
    assert command.output.count("Traceback") == 1


@pytest.mark.parametrize("nproc", [1, 2])
def test_leaving_with_status_0_is_no_success(nproc, new_run):
    new_run(NOISY).start(nproc=nproc, env={"FAULT": "loss:2:0:exit"}).expect(1, "sys.exit(0)")
