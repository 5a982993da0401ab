"""Tasks that keep every promise, and yet train otherwise than in a plain loop."""

import torch

import samestep


class Chained(samestep.Task):
    is_persistent = True

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(4), persistent=self.is_persistent)

    def loss(self, x):
        self.scale.copy_(-self.scale)
        return (self.net(x) - 3 * self.scale).square().mean()


class Unsaved(Chained):
    """A buffer that is not persistent should be a cache, which no result depends on."""

    is_persistent = False


def build(task: str):
    return samestep.Job(globals()[task](), torch.randn(16, 4))
