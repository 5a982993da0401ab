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


class Sensitive(samestep.Task):
    """It is sound, but its last bits choose its gradient, and channels-last rounds them in another way."""

    def __init__(self):
        super().__init__()
        # Deep enough to be tuned, and wide enough for PyTorch to compare the weights on several threads.
        self.net = torch.nn.Sequential(*(torch.nn.Conv2d(n, 128, 3, padding=1) for n in [4] + [128] * 7))

    def loss(self, x):
        images = x[:, :, None, None] * torch.randn(8, 8)
        return 1000 + (1e7 * self.net(images)).sin().mean()


def build(task: str):
    return samestep.Job(globals()[task](), torch.randn(16, 4))
