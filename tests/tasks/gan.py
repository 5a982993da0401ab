"""A small GAN: the generator's phase hands its samples to the critic's, and is trained at every second step."""

import faults
import torch
from noisy import Points
from torch import nn
from torch.nn import functional as F

import samestep


class Gan(samestep.Task):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 32))
        self.critic = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(32, 16)),
            nn.BatchNorm1d(16),
            nn.LeakyReLU(0.2),
            nn.Dropout(0.2),
            nn.Linear(16, 1),
        )
        self.register_buffer("fake_mean", torch.zeros(32))

    def phases(self):
        return [
            samestep.Phase("generator", self.generator, self.generator_loss, every=2),
            samestep.Phase("critic", self.critic, self.critic_loss, after=1),
        ]

    def generator_loss(self, batch):
        faults.happen("loss", self.step)
        real = batch[0]
        fake = self.generator(torch.randn(len(real), 4, dtype=real.dtype, device=real.device))
        return {"loss": F.softplus(-self.critic(fake)).mean(), "outputs": {"fake": fake}}

    def critic_loss(self, batch, outputs):
        real, fake = self.critic(batch[0].flatten(1)), self.critic(outputs["fake"] - self.fake_mean)
        return {
            "loss": F.softplus(-real).mean() + F.softplus(fake).mean(),
            "real_logit": real.mean(),
            "sums": {"fake": outputs["fake"].sum(0), "count": len(fake)},
        }

    def after_update(self, phase, sums, gather):
        if phase == "critic":
            self.fake_mean.lerp_(sums["fake"] / sums["count"], 0.1)


def build(double: bool = False):
    dtype = torch.float64 if double else torch.float32
    return samestep.Job(Gan().to(dtype), train=Points(95, dtype, "train"), val=Points(30, dtype, "val"))
