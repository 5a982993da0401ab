"""CLIP in small: two towers, a learnt temperature, and a head that only the loss uses."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import samestep


class Clip(samestep.Task):
    def __init__(self, noisy=False):
        super().__init__()
        extras = [nn.BatchNorm1d(8), nn.Dropout(0.3)] if noisy else []
        self.image = nn.Sequential(nn.Linear(5, 8), *extras, nn.Tanh(), nn.Linear(8, 4))
        self.text = nn.Sequential(nn.Embedding(7, 8), nn.Flatten(), nn.Linear(24, 4))
        self.head = nn.Linear(4, 4)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("losses", torch.tensor(0))

    def phases(self):
        return [samestep.Phase("clip", self, self.contrast, encode=self.encode)]

    def encode(self, batch):
        image, text = batch.pop("image"), batch.pop("text")
        return {"image": self.image(image) - self.centre, "text": self.text(text), "name": batch["name"]}

    def contrast(self, encoded):
        image, text = normalize(self.head(encoded["image"])), normalize(encoded["text"])
        assert len(set(encoded["name"])) == len(image)
        logits, targets = image @ text.T / self.temperature, torch.arange(len(image))
        if self.training:
            self.centre.lerp_(encoded["image"].detach().mean(0).to(self.centre), 0.1)
            self.losses += 1
        loss = cross_entropy(logits, targets) + cross_entropy(logits.T, targets)
        return {"loss": loss + 0.1 * self.text[0].weight.square().mean(), "temperature": self.temperature}


def pairs(count, dtype=torch.float64):
    generator = torch.Generator().manual_seed(count)
    images, texts = torch.randn(count, 5, generator=generator), torch.randint(7, (count, 3), generator=generator)
    return [{"image": images[n].to(dtype), "text": texts[n], "name": f"pair {n}"} for n in range(count)]


class Failing(Clip):
    def encode(self, batch):
        if self.step == 2 and "pair 3" in batch["name"]:
            raise samestep.RunError("pair 3 is cursed")
        return super().encode(batch)


def build(noisy: bool = False, dtype: str = "float64", samples: int = 18, fails: bool = False):
    dtype = getattr(torch, dtype)
    return samestep.Job((Failing if fails else Clip)(noisy).to(dtype), pairs(samples, dtype), pairs(10, dtype))
