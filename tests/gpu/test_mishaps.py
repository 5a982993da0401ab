"""Ranks that die, and launchers' ways of handing out GPUs."""

from pathlib import Path

import pytest
import torch

from gpu import steady
from harness import Command, free_port

pytestmark = pytest.mark.gpu
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 CUDA devices")

SMALL = {"recipe": f"{Path(__file__).with_name('mishaps.py')}:build", "steps": 3, "batch_size": 8, "device": "cuda"}


def start_two(run, each=({}, {}), **env):
    """As a launcher does that leaves the survivors alone."""
    env |= {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    arguments = ["train", run.config, "micro_batch_size=4", "workers=0", "--out", run.out]
    return [Command(arguments, run.out.parent, env | own | {"RANK": n, "LOCAL_RANK": n}) for n, own in enumerate(each)]


@needs_two
def test_a_rank_exits_when_its_peer_has_died(new_run):
    first, _ = start_two(new_run(SMALL), MISHAP="kill")
    first.expect(1, "Rank 1")


@needs_two
def test_a_device_side_assert_points_at_the_users_line(new_run):
    first, second = start_two(new_run(SMALL), MISHAP="assert")
    assert "During handling" not in second.expect(1, "device-side assert", "the user's own line").output
    first.expect(1)


def test_a_forked_worker_leaves_its_parents_batches_alone(new_run):
    assert new_run(SMALL, workers=1).train(env={"MISHAP": "cycle"}).metrics("val")


@needs_two
def test_each_rank_may_see_one_gpu_but_not_the_same(new_run):
    first, second = start_two(new_run(SMALL), [{"CUDA_VISIBLE_DEVICES": n} for n in (0, 1)])
    first.expect(0), second.expect(0)
    first, second = start_two(new_run(SMALL, "shared"), CUDA_VISIBLE_DEVICES=0)
    first.expect(2, "Ranks 0 and 1 would use the same GPU"), second.expect(2)


@needs_two
def test_a_script_keeps_the_gpu_that_it_chose_and_hears_of_the_idle_ones(tmp_path):
    (script := tmp_path / "own.py").write_text(
        f"""import runpy, torch, samestep
torch.cuda.set_device(1)
torch.ones(1, device="cuda")
job = runpy.run_path({steady.__file__!r})["build"]()
samestep.Trainer(job, {{"steps": 1, "batch_size": 40, "workers": 0}}, out="run").fit()
print("trained on", job.task.net[1].weight.device)"""
    )
    Command([], tmp_path, script=str(script)).expect(0, "trained on cuda:1", "are idle", "micro_batch_size=auto")
