"""Tasks in float64 that draw no random numbers, so that a GPU must give the CPU's values."""

import torch
from torch import nn
from torch.nn import functional as F

import samestep


def points(length, dtype=torch.float64):
    """Inputs, targets, and which targets count. Two samples in five have none that does."""
    generator = torch.Generator().manual_seed(length)
    inputs, targets = (torch.randn(length, width, generator=generator, dtype=dtype) for width in (5, 3))
    valid = (torch.rand(length, 3, generator=generator) < 0.5) & (torch.rand(length, 1, generator=generator) < 0.6)
    return torch.utils.data.TensorDataset(inputs, targets, valid)


class Regression(samestep.Task):
    def __init__(self, depth=1):
        super().__init__()
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(5, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(depth))
        self.net = nn.Sequential(*blocks, nn.Linear(5, 3))

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])


class Weighted(Regression):
    def loss(self, batch):
        inputs, targets, valid = batch
        errors = (self.net(inputs) - targets).square() * valid
        return {"loss": errors.sum() / valid.sum(), "weight": valid.sum()}  # NaN where nothing is valid


class NotFinite(Regression):
    """In the second step the loss is not finite, and in the fourth only the gradient."""

    def loss(self, batch):
        loss = super().loss(batch)
        return loss * float("nan") if self.step == 1 else loss + (loss * 0).sqrt() if self.step == 3 else loss


class Scored(Regression):
    def evaluate(self, batch):
        errors = self.net(batch[0]) - batch[1]
        self.log_image("errors", errors.sigmoid())
        self.log_histogram("errors", errors)
        return {
            "loss": errors.square().mean(1),
            "bias": samestep.Mean(errors.mean(), batch[2].sum()),
            "signs": samestep.Sum((errors > 0).sum(0)),
            "largest": samestep.Collect(errors.amax(1)),
        }

    def summarize(self, totals):
        return totals | {"signs": totals["signs"][0], "largest": totals["largest"].median()}


class Distilled(Regression):
    """The teacher's phase hands its answers to the student's, and is trained at every second step."""

    def __init__(self):
        super().__init__()
        self.student = nn.Linear(5, 3)
        self.register_buffer("centre", torch.zeros(3))

    def phases(self):
        return [
            samestep.Phase("teacher", self.net, self.teacher_loss, every=2),
            samestep.Phase("student", self.student, self.student_loss, after=1),
        ]

    def teacher_loss(self, batch):
        answers = self.net(batch[0])
        return {"loss": F.mse_loss(answers, batch[1]), "outputs": {"answers": answers}}

    def student_loss(self, batch, outputs):
        answers = outputs["answers"]
        loss = F.mse_loss(self.student(batch[0]), answers - self.centre)
        return {"loss": loss, "sums": {"total": answers.sum(0), "count": len(answers)}, "gather": {"all": answers}}

    def after_update(self, phase, sums, gather):
        if phase == "student":
            self.centre.lerp_(sums["total"] / sums["count"] + gather["all"].std(0), 0.1)


def build(task: str = "Regression", double: bool = True):
    dtype = torch.float64 if double else torch.float32
    kind = {kind.__name__: kind for kind in (Regression, Weighted, NotFinite, Scored, Distilled)}[task]
    return samestep.Job(kind().to(dtype), points(50, dtype), points(13, dtype))


# Three micro-batches, of which the last is short.
STEADY = {
    "steps": 6,
    "batch_size": 10,
    "micro_batch_size": 4,
    "workers": 0,
    "optimizer": {"name": "adamw", "lr": 0.01, "clip_norm": 0.5},
    "ema": {"decay": 0.8},
    "eval": {"every": 3, "batch_size": 5},
    "log": {"every": 2},
}
# For float64. Some of a GPU's optimisers hold the rate or the step in float32.
TOLERANCE = 1e-6
