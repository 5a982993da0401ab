"""What a step asks of the device: no wait, and few launches beyond a plain loop's."""

import contextlib
import dataclasses
import gc

import pytest
import torch

import samestep
from gpu import null_gpu, steady
from gpu.null_gpu.counting import counting

pytestmark = pytest.mark.gpu
only_on_null_gpu = pytest.mark.skipif(not null_gpu.IS_ACTIVE, reason="only the null GPU counts launches")


@contextlib.contextmanager
def warm_steps(task, out, **settings):
    """Of a run that neither logs nor saves, after the first two, which allocate and try things out."""
    config = {"steps": 99, "batch_size": 8, "workers": 0, "device": "cuda", "log": {"every": 99}} | settings
    job = samestep.Job(task, steady.points(50, torch.float32))
    gc.collect()  # a forked worker would abort if it freed the batches of an earlier test
    with contextlib.closing(samestep.Trainer(job, config, out=out).steps()) as steps:
        next(steps), next(steps)
        yield steps


@contextlib.contextmanager
def no_host_wait():
    if null_gpu.IS_ACTIVE:
        with counting() as counts:
            yield
        assert counts.host_waits == 0, counts.waits_at
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb", "lars"])
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (steady.Regression, {"workers": 1, "ema": True}),
        (steady.Weighted, {"precision": "fp16"}),
        (steady.NotFinite, {"precision": "bf16", "bitwise": True}),
    ],
    ids=["workers and an average", "loss weights and fp16", "a skipped update under bitwise"],
)
def test_the_host_never_waits_in_a_step(task, settings, optimizer, tmp_path):
    settings = settings | {"micro_batch_size": 4, "optimizer": {"name": optimizer, "clip_norm": 1.0}}
    with warm_steps(task(), tmp_path, **settings) as steps, no_host_wait():
        assert [next(steps) for _ in range(3)] == [3, 4, 5]


@pytest.mark.parametrize("optimizer", ["adam", "lamb", "lars"])
def test_nor_with_weights_of_16_bits(optimizer, tmp_path):
    task = steady.Regression().bfloat16()
    with warm_steps(task, tmp_path, optimizer=optimizer, precision="bf16") as steps, no_host_wait():
        next(steps)


@only_on_null_gpu
def test_an_optimizer_that_cannot_skip_by_itself_costs_one_wait(tmp_path):
    with warm_steps(steady.Regression(), tmp_path, optimizer="adamax") as steps, counting() as counts:
        next(steps)
    assert counts.host_waits == 1, counts.waits_at


def count_plain_step(task):
    optimizer = torch.optim.AdamW(task.cuda().parameters(), fused=True)
    for _ in range(2):
        with counting() as counts:
            optimizer.zero_grad()
            task.loss(
                [tensor.to("cuda", non_blocking=True) for tensor in steady.points(8, torch.float32)[:]]
            ).backward()
            optimizer.step()
    return counts


@only_on_null_gpu
def test_the_launches_beyond_a_plain_loop_do_not_grow_with_the_model(tmp_path):
    extra = []
    for depth in (1, 6):
        with warm_steps(steady.Regression(depth), tmp_path / str(depth)) as steps, counting() as ours:
            next(steps)
        plain = count_plain_step(steady.Regression(depth))
        assert dataclasses.replace(ours, launches=0) == dataclasses.replace(plain, launches=0)
        extra.append(ours.launches - plain.launches)
    assert extra[0] == extra[1] <= 51  # the checks of the loss, the buffers and the gradient
