"""The U-Net's layers. Their attribute names are the keys of improved-diffusion's and guided-diffusion's files."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import samestep

Layer = TypeVar("Layer", bound=nn.Module)


def group_norm(channels: int) -> nn.GroupNorm:
    """32 groups, or fewer where that would leave a group one channel, whose mean level it would then erase."""
    groups = max(count for count in range(1, 33) if channels % count == 0 and (count == 1 or channels > count))
    return nn.GroupNorm(groups, channels)


def dlas_groups(channels: int) -> int:
    groups = math.gcd(channels, 8 if channels <= 16 else 16 if channels <= 64 else 32)
    if groups < 4:
        raise samestep.InputError(f"this form needs multiples of 4 channels, and a layer has {channels}.", key="width")
    return groups


def conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def sinusoids(time: Tensor, width: int) -> Tensor:
    half = width // 2
    angles = time[:, None] * torch.exp(torch.arange(half, device=time.device) * (-math.log(10_000) / half))
    return torch.cat([angles.cos(), angles.sin()], 1)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding_width: int, dropout: float) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(group_norm(inputs), nn.SiLU(), conv(inputs, outputs))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(embedding_width, 2 * outputs))
        self.out_layers = nn.Sequential(
            group_norm(outputs), nn.SiLU(), nn.Dropout(dropout), zeroed(conv(outputs, outputs))
        )
        self.skip_connection = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.emb_layers(embedding)[:, :, None, None].chunk(2, 1)
        norm, activation, dropout, last = self.out_layers
        hidden = torch.addcmul(shift, norm(self.in_layers(x)), 1 + scale)
        return self.skip_connection(x) + last(dropout(activation(hidden)))


class Attention(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = group_norm(channels)
        self.qkv = nn.Conv1d(channels, 3 * channels, 1)
        self.proj_out = zeroed(nn.Conv1d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        # As linear layers over tokens, which is how a channels-last image already lies in memory.
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        qkv = functional.linear(tokens, self.qkv.weight.squeeze(2), self.qkv.bias)
        queries, keys, values = qkv.unflatten(2, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        mixed = functional.linear(mixed, self.proj_out.weight.squeeze(2), self.proj_out.bias)
        return x + mixed.transpose(1, 2).reshape(x.shape)


class Downsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.op = conv(channels, channels, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(functional.interpolate(x, scale_factor=2))


class Stage(nn.Sequential):
    """Layers in a row, of which the residual ones are told the timestep."""

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, embedding) if isinstance(layer, Residual) else layer(x)
        return x
