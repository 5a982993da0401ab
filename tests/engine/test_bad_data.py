"""Values that are not finite, and samples that cannot be read."""

import pytest
import safetensors.torch
import torch

from harness import GAN, NOISY, assert_same_bits
from samestep.data.order import DataOrder

BITWISE = {**NOISY, "bitwise": True}
ORDER = DataOrder(95, [4, 4, 4, 4, 2], seed=0)


def listed(numbers):
    return ",".join(map(str, numbers))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("config", [NOISY, GAN], ids=["classifier", "gan"])
def test_a_nan_sample_skips_that_update_on_all_ranks(config, new_run, unbroken):
    env = {"NAN_TRAIN": ORDER.micro_batch(2, 3)[1]}
    run = new_run(config, bitwise=True, checkpoint={"every": 1})
    run.start(nproc=3, env=env).expect(0, "Skipped the update of step 3")
    assert_same_bits(run, unbroken(config, bitwise=True, env=env))
    event = run.events("skipped_step")[0]
    phase = "main" if config is NOISY else "critic"
    assert (event["step"], event["phase"], event["samples"]) == (3, phase, ORDER.micro_batch(2, 3))
    assert all(value.isfinite().all() for value in run.weights().values() if torch.is_tensor(value))


def test_a_nan_gradient_on_one_rank_leaves_weights_buffers_and_optimizer_untouched(new_run):
    run = new_run(NOISY).train("--stop-at", 2, nproc=2, status=75)
    run.train("--stop-at", 3, nproc=2, status=75, env={"NAN_GRADIENT_STEPS": 2, "NAN_RANK": 1})
    before, after = run.checkpoints()
    assert (before / "optimizers.safetensors").read_bytes() == (after / "optimizers.safetensors").read_bytes()
    torch.testing.assert_close(
        *(safetensors.torch.load_file(c / "model.safetensors") for c in (before, after)), rtol=0, atol=0
    )
    (event,) = run.events("skipped_step")
    assert (event["reason"], event["samples"]) == ("non-finite gradient", ORDER.batch(2))


def test_ten_in_a_row_end_the_run_with_the_last_good_checkpoint(new_run):
    run = new_run(NOISY, steps=40, checkpoint={"every": 1, "keep": 2})
    env = {"NAN_LOSS_STEPS": listed([*range(2, 11), *range(13, 40)])}
    for _ in range(2):
        run.start(nproc=2, env=env).expect_error(1, "10 updates in a row", "step 23")
        assert (run.summary()["status"], run.saved_steps()) == ("failed", [2, 12, 13])  # 2 is for a replay
        assert [event["step"] for event in run.events("skipped_step")] == [*range(3, 12), *range(14, 24)]


def test_weights_that_overflow_are_never_a_success(new_run):
    run = new_run(NOISY, steps=1, optimizer={"name": "sgd", "lr": 1e38, "weight_decay": 1e3}, schedule=None)
    run.start(nproc=2).expect_error(1, "no longer finite")
    assert not run.checkpoints() and not (run.out / "model.safetensors").exists()


@pytest.mark.parametrize(("nproc", "workers", "split"), [(1, 0, "train"), (3, 1, "train"), (2, 0, "val")])
def test_an_unreadable_sample_is_named(nproc, workers, split, new_run):
    index = ORDER.micro_batch(3, 4)[0] if split == "train" else 29
    run = new_run(NOISY, workers=workers)
    command = run.start(nproc=nproc, env={f"UNREADABLE_{split.upper()}": index})
    command.expect(1, f"sample {index} (/data/{split}/{index}.bin)", "truncated file", "bad_samples=skip")
    assert command.output.count("Cannot read") == 1 and "Traceback" not in command.output
    assert run.summary()["status"] == "failed"


def test_skipping_does_not_depend_on_the_process_count(new_run, unbroken):
    bad = ORDER.batch(0)[5:11]
    env = {"UNREADABLE_TRAIN": listed(bad), "UNREADABLE_VAL": "3,28,29"}
    run = new_run(BITWISE, bad_samples="skip", workers=1)
    run.train("--stop-at", 5, nproc=3, env=env, status=75).train(nproc=2, env=env)
    assert_same_bits(run, unbroken(BITWISE, bad_samples="skip", env=env))
    assert {(line["samples"], line["index"]) for line in run.metrics("val")} == {(27, (sum(range(28)) - 3) / 27)}
    files = [f"/data/train/{index}.bin" for index in bad] + [f"/data/val/{index}.bin" for index in (3, 28, 29)]
    assert sorted(event["file"] for event in run.events("skipped_sample")) == sorted(files)


@pytest.mark.parametrize(
    ("count", "share", "status"),
    [
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(10, 0.01, 0), (11, 0.01, 1)]),
        (19, 0.2, 0),
        (20, 0.2, 1),
        (95, 1, 1),
    ],
)
def test_skipping_has_a_limit(count, share, status, new_run):
    run = new_run(NOISY, bad_samples="skip", max_bad_share=share)
    env = {"UNREADABLE_TRAIN": listed(range(count))}
    if count < 95:
        run.train("--stop-at", 1, env=env, status=75)
    run.start(nproc=2, env=env).expect(status, *["cannot be read", "bad_samples=skip"] * status)
