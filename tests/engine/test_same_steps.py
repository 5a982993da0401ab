"""P1, P2 and P4, with real processes."""

import pytest

from harness import GAN, NOISY, assert_close, assert_same_bits

TASKS = pytest.mark.parametrize("config", [NOISY, GAN], ids=["classifier", "gan"])


@pytest.mark.quick_cases(5)
@TASKS
@pytest.mark.parametrize(("nproc", "workers"), [(1, 2), (2, 0), (2, 1), (3, 0), (3, 2), (4, 0), (4, 1)])
def test_bitwise_runs_have_the_same_bits(config, nproc, workers, new_run, unbroken):
    run = new_run(config, bitwise=True, workers=workers).train(nproc=nproc)
    assert_same_bits(run, unbroken(config, bitwise=True))
    assert run.summary()["hardware"]["processes"] == nproc


@pytest.mark.quick_cases(2)
@TASKS
@pytest.mark.parametrize(("nproc", "workers"), [(2, 1), (3, 0), (4, 0)])
def test_default_runs_agree_in_float64(config, nproc, workers, new_run, unbroken):
    run = new_run(config, options={"double": True}, workers=workers).train(nproc=nproc)
    assert_close(run, unbroken(config, options={"double": True}))


@TASKS
def test_another_seed_differs(config, new_run, unbroken):
    run, reference = new_run(config, bitwise=True, seed=1).train(), unbroken(config, bitwise=True)
    assert all(mine != theirs for mine, theirs in zip(run.metrics(), reference.metrics(), strict=True))


@TASKS
def test_idle_processes_are_warned_of_and_change_nothing(config, new_run, unbroken):
    run = new_run(config, bitwise=True, micro_batch_size=9)
    command = run.start(nproc=3).expect(0, "1 of the 3 processes are idle", "micro_batch_size=6")
    assert command.output.count("are idle") == 1
    assert_same_bits(run, unbroken(config, bitwise=True, micro_batch_size=9))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_the_same_bits(precision, new_run, unbroken):
    run = new_run(NOISY, bitwise=True, precision=precision).train(nproc=3)
    assert_same_bits(run, unbroken(NOISY, bitwise=True, precision=precision))
    assert run.metrics() != unbroken(NOISY, bitwise=True).metrics()


def test_evaluating_logging_and_saving_do_not_disturb_training(new_run, unbroken):
    run = new_run(NOISY, bitwise=True).train("eval.every=1", "eval.weights=ema", "log.every=1", "checkpoint.every=1")
    for name in ("model.safetensors", "ema.safetensors"):
        assert (run.out / name).read_bytes() == (unbroken(NOISY, bitwise=True).out / name).read_bytes()


@pytest.mark.parametrize("length", [101, 2])
@pytest.mark.parametrize("nproc", [1, 2, 3])
def test_every_validation_sample_counts_once(length, nproc, new_run):
    (line,) = new_run(NOISY, steps=1, options={"val": length}).train(nproc=nproc).metrics("val")
    assert line["samples"] == length
    assert line["index"] == (length - 1) / 2


def test_two_jobs_run_at_once(new_run):
    first, second = new_run(NOISY, "first"), new_run(NOISY, "second")
    for command in [first.start(nproc=2), second.start(nproc=2)]:
        command.expect(0)
    assert_same_bits(first, second)
