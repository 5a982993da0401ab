"""What a user of DL-Art-School brings along: small networks with its hooks, a data set and a loss."""

from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F


class Tokens(torch.utils.data.Dataset):
    def __init__(self, data, count=6):
        self.ids = torch.randint(9, (count, 3), generator=torch.manual_seed(0))

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return {"ids": self.ids[index], "wanted": self.ids[index].float().sin()}


class Tagger(nn.Module):
    """Its names sort in another order than they stand in, and its square layers would fit each other's state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.words = nn.Embedding(9, 4)
        self.body = nn.Sequential(*(nn.Linear(4, 4) if n % 5 == 2 or n == 10 else nn.Tanh() for n in range(11)))
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 1)
        self.gain = nn.Parameter(torch.ones(4))
        self.head.weight.PARAM_GROUP = self.head.bias.PARAM_GROUP = "head"
        self.body[7].bias.DO_NOT_TRAIN = True
        for name, parameter in self.named_parameters():  # as mup.set_base_shapes leaves them
            growing = 2 if name.startswith("body") and name.endswith("weight") else 1
            parameter.infshape = SimpleNamespace(ninf=lambda n=growing: n, width_mult=lambda: 4.0)

    def forward(self, ids):
        return self.head(self.norm(self.body(self.words(ids))) * self.gain)[..., 0]


class Hooked(Tagger):
    temperature = offset = 0.0

    def __init__(self):
        super().__init__()
        self.gain.DO_NOT_TRAIN_UNTIL = 2

    def forward(self, ids):
        return super().forward(ids) * self.temperature + self.offset

    def network_loaded(self):
        self.offset = 0.25
        self.head.bias.data += 1

    def provide_ema(self, average):
        self.average = average

    def update_for_step(self, step, folder):
        self.temperature = 1 + step / 4

    def before_step(self, step):
        self.words.weight.grad *= 3

    def after_step(self, step):
        self.norm.bias.data.lerp_(self.average.norm.bias, 0.5)

    def get_debug_values(self, step, name):
        return {"temperature": self.temperature, name: {"iteration": step}, "histogram_gain": self.gain.detach()}

    def get_grad_norm_parameter_groups(self):
        return {"words": list(self.words.parameters())}

    def visual_dbg(self, step, folder):
        Path(folder, f"{step}.txt").touch(exist_ok=False)


class LooksAtEachPass(Tagger):
    def after_backward(self, step):
        pass


class Enlarger(nn.Module):
    def __init__(self, nf, **_):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1)

    def forward(self, small):
        return F.interpolate(self.conv(small), scale_factor=8)


class Flow(Enlarger):
    def forward(self, large, small, noise, deviation, reverse):
        assert noise is None and (deviation, large is None) == ((0.4, True) if reverse else (None, False))
        enlarged = F.interpolate(self.conv(small), scale_factor=4)
        return (enlarged, None) if reverse else (large - enlarged, (large - enlarged).square().mean((1, 2, 3)))


class Autoencoder(Enlarger):
    def __init__(self, channel, **_):
        super().__init__(channel)

    def forward(self, images):
        return self.conv(images), self.conv.weight.square().mean()


class SelfTaught(Enlarger):
    def __init__(self, subnet, **_):
        super().__init__(subnet)

    def forward(self, view):
        return (self.conv(view) - view).square().mean()


class Speech(torch.utils.data.Dataset):
    def __init__(self, data):
        self.lines = Path(data).read_text().splitlines()

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        sample = {"padded_text": torch.arange(5), "input_lengths": 5, "output_lengths": 5}
        return sample | {"padded_mel": torch.full((8, 5), index / 9), "padded_gate": torch.zeros(5)}


class Speaker(nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.frames = nn.Embedding(5, 8)

    def forward(self, text, text_lengths, mel, mel_lengths):
        frames = self.frames(text).mT
        return frames, 2 * frames, frames.mean(1), None


def speech_loss(mel_target, mel_output, mel_output_postnet, gate_target, gate_output):
    errors = F.mse_loss(mel_output, mel_target) + F.mse_loss(mel_output_postnet, mel_target)
    return errors + F.binary_cross_entropy_with_logits(gate_output, gate_target)
