"""The real command on one GPU and on several."""

import pytest
import torch

from gpu import null_gpu, steady
from gpu.steady import STEADY, TOLERANCE
from harness import GAN, NOISY, TASKS, assert_close, assert_same_bits

pytestmark = pytest.mark.gpu

SHORT = {"steps": 6, "device": "cuda", "bitwise": True}


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA devices")


def steady_config(task, **settings):
    return STEADY | {"recipe": f"{steady.__file__}:build", "options": {"task": task}} | settings


@pytest.mark.parametrize(
    ("config", "precision"), [(NOISY, "fp16"), (NOISY, "bf16"), (GAN, "fp32")], ids=["fp16", "bf16", "gan"]
)
def test_a_resumed_run_with_pinned_workers_has_the_same_bits(config, precision, new_run, unbroken):
    run = new_run(config, workers=2, precision=precision, **SHORT)
    run.train("--stop-at", 3, status=75).train("--max-restarts", 1)
    assert_same_bits(run, unbroken(config, precision=precision, **SHORT))
    assert run.summary()["hardware"]["device"] == "cuda"


def test_more_processes_than_gpus_is_explained(new_run):
    new_run(NOISY, device="cuda").start(nproc=torch.cuda.device_count() + 1).expect(2, "one process for each GPU")


@pytest.mark.parametrize(
    ("config", "precision", "nproc"),
    [
        pytest.param(GAN, "fp32", 2, marks=needs_gpus(2), id="gan"),
        pytest.param(NOISY, "fp16", 3, marks=needs_gpus(3), id="fp16"),
    ],
)
def test_several_gpus_give_the_bits_of_one(config, precision, nproc, new_run, unbroken):
    run = new_run(config, precision=precision, **SHORT).train(nproc=nproc)
    assert_same_bits(run, unbroken(config, precision=precision, **SHORT))


@needs_gpus(2)
@pytest.mark.parametrize(
    ("task", "sharding"), [("NotFinite", "none"), ("Scored", "none"), ("Distilled", "optimizer"), ("Weighted", "full")]
)
def test_two_gpus_have_the_values_of_one_cpu(task, sharding, new_run, unbroken):
    units = ["net.0"] if sharding == "full" else []
    run = new_run(steady_config(task), device="cuda", sharding=sharding, sharding_units=units)
    if sharding != "none":  # its state is gathered and shared out again
        run.train("--stop-at", 3, nproc=2, status=75)
    assert_close(run.train(nproc=2), unbroken(steady_config(task), device="cpu"), TOLERANCE)


@needs_gpus(2)
def test_shared_batch_norm_equals_one_larger_micro_batch(new_run, unbroken):
    run = new_run(steady_config("Regression", micro_batch_size=5), device="cuda", shared_batch_norm=True)
    assert_close(
        run.train(nproc=2), unbroken(steady_config("Regression", micro_batch_size=10), device="cpu"), TOLERANCE
    )


@needs_gpus(2)
def test_gradients_that_are_sent_during_backward_have_the_values_of_the_cpu(new_run, unbroken, tmp_path):
    config = {"recipe": f"{TASKS / 'overlap.py'}:build", "options": {"twist": "weighted"}, "workers": 0}
    config |= {"steps": 4, "batch_size": 8, "micro_batch_size": 2}
    assert_close(new_run(config, device="cuda").train(nproc=2), unbroken(config, device="cpu"), TOLERANCE)
    assert int((tmp_path / "sent-early-1").read_text()) > 4


@needs_gpus(3)
def test_full_sharding_has_the_bits_of_one_gpu(new_run, unbroken):
    config = steady_config("Weighted", bitwise=True, device="cuda", micro_batch_size=2)
    config["options"]["double"] = False
    if null_gpu.IS_ACTIVE:  # its values come from the CPU's AdamW, which rounds the end of a tensor in another way
        config["optimizer"] = {"name": "sgd", "lr": 0.1, "momentum": 0, "clip_norm": 0.5}
    assert_same_bits(new_run(config, sharding="full", sharding_units=["net.0"]).train(nproc=3), unbroken(config))


@needs_gpus(2)
def test_a_task_on_the_meta_device_is_never_whole_on_a_gpu(new_run, unbroken):
    options = {"width": 725, "depth": 12, "frozen": 11}
    config = {"recipe": f"{TASKS / 'on_meta.py'}:build", "options": options, "steps": 2, "batch_size": 8}
    config |= {"micro_batch_size": 4, "workers": 0, "precision": "bf16", "optimizer": {"name": "sgd", "lr": 0.01}}
    run = new_run(config, device="cuda", sharding="full").train("--stop-at", 1, nproc=2, status=75).train(nproc=2)
    whole = unbroken(config, device="cuda")
    # Gathered in bfloat16, the matrices are what autocast would have made of them.
    torch.testing.assert_close(run.weights(), whole.weights(), rtol=0, atol=1e-6 if null_gpu.IS_ACTIVE else 1e-3)
    peaks = [own.events("speed")[-1]["peak_device_memory_mb"] for own in (run, whole)]
    assert peaks[0] < peaks[1] - 0.2 * (run.out / "model.safetensors").stat().st_size / 1e6
