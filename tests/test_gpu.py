"""What only a real device can show."""

import sys

import pytest
import torch

import samestep
from harness import GAN, NOISY, TASKS, assert_close, assert_same_bits

sys.path.insert(0, str(TASKS))
import noisy

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.mark.parametrize("config", [NOISY, GAN], ids=["classifier", "gan"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resumed_run_with_pinned_workers_has_the_same_bits(config, precision, new_run, unbroken):
    settings = {"device": "cuda", "bitwise": True, "precision": precision}
    run = new_run(config, workers=2, **settings).train("--stop-at", 5, status=75).train("--max-restarts", 1)
    assert_same_bits(run, unbroken(config, **settings))
    assert run.summary()["hardware"]["device"] == "cuda"


def test_a_run_moves_between_the_gpu_and_the_cpu(new_run):
    run = (
        new_run(NOISY)
        .train("device=cuda", "--stop-at", 3, status=75)
        .train("device=cpu", "--stop-at", 6, nproc=2, status=75)
    )
    assert run.train("device=cuda").summary()["step"] == 12


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_synchronisation_between_log_lines(precision, tmp_path):
    config = {
        **NOISY,
        "recipe": None,
        "device": "cuda",
        "workers": 1,
        "precision": precision,
        "log": {"every": 99},
        "eval": {"every": None},
    }
    steps = samestep.Trainer(noisy.build(), config, out=tmp_path).steps()
    next(steps), next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert [next(steps) for _ in range(5)] == [3, 4, 5, 6, 7]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        steps.close()


def test_more_processes_than_gpus_is_explained(new_run):
    new_run(NOISY, device="cuda").start(nproc=torch.cuda.device_count() + 1).expect(2, "one process for each GPU")


@two_gpus
@pytest.mark.parametrize("config", [NOISY, GAN], ids=["classifier", "gan"])
def test_nccl_gives_the_same_bits(config, new_run, unbroken):
    assert_same_bits(
        new_run(config, device="cuda", bitwise=True).train(nproc=2), unbroken(config, device="cuda", bitwise=True)
    )


@two_gpus
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_sharding_over_nccl(sharding, new_run, unbroken):
    settings = {"device": "cuda", "options": {"double": True}}
    assert_close(new_run(NOISY, sharding=sharding, **settings).train(nproc=2), unbroken(NOISY, **settings))


def test_an_average_on_the_cpu_equals_one_on_the_gpu(new_run, unbroken):
    settings = {"device": "cuda", "options": {"double": True}, "eval": {"every": 4, "weights": "ema"}}
    run = new_run(NOISY, **settings).train("ema.device=cpu", "--stop-at", 5, status=75).train("ema.device=cpu")
    assert_close(run, unbroken(NOISY, **settings))
