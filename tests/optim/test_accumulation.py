"""Adaptive accumulation, beside a plain loop and across a resume."""

import itertools

import pytest
import torch
from torch import nn

import samestep
from harness import NOISY, assert_same_bits
from samestep.data.order import DataOrder
from small_tasks import DATA, Fit, train


def test_adaptive_accumulation_equals_a_plain_loop(tmp_path):
    plain, order = Fit(), DataOrder(64, [4], 0)
    optimizer, watched = torch.optim.Adam(plain.parameters(), 0.01), [plain.net[0].weight, plain.net[2].weight]
    sizes, angles = [], []
    for step in range(60):
        before = [None if weight.grad is None else weight.grad.clone() for weight in watched]
        plain.loss(DATA[order.batch(step)]).backward()
        angles.append(
            [
                a if a is None else torch.cosine_similarity(a.flatten(), w.grad.flatten(), 0).acos()
                for a, w in zip(before, watched, strict=True)
            ]
        )
        has_fallen = [any(b < a for a, b in itertools.pairwise(own[1:])) for own in zip(*angles, strict=True)]
        if all(has_fallen) or len(angles) == 5:
            for parameter in plain.parameters():
                parameter.grad /= len(angles)
            nn.utils.clip_grad_norm_(plain.parameters(), 0.4)
            optimizer.step()
            optimizer.zero_grad()
            sizes, angles = [*sizes, len(angles)], []
    settings = {"name": "adam", "lr": 0.01, "clip_norm": 0.4, "adaptive_accumulation": {"max_batches": 5}}
    run = train(tmp_path, Fit(), steps=60, optimizer=settings)
    assert min(sizes) == 3 and max(sizes) > 3
    torch.testing.assert_close(run.weights(), dict(plain.state_dict()), rtol=0, atol=1e-9)
    assert (run.metrics()[-1]["updates"], run.metrics()[-1]["batches_per_update"]) == (
        len(sizes),
        sum(sizes) / len(sizes),
    )


@pytest.mark.parametrize("sharding", ["none", "optimizer"])
def test_pending_gradients_are_in_the_checkpoint(sharding, new_run, unbroken):
    config = {**NOISY, "bitwise": True, "optimizer": {"lr": 0.01, "adaptive_accumulation": {"tensors": 1}}}
    run = new_run(config, sharding=sharding).train("--stop-at", 2, status=75, nproc=2)
    assert (
        samestep.load_weights(run.checkpoints()[-1] / "optimizers.safetensors")["main"]["pending"]["counts"]["pending"]
        == 2
    )
    assert_same_bits(run.train(nproc=3), unbroken(config))
    assert run.metrics("train")[-1]["updates"] >= 2
