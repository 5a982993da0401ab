"""The U-Net of Nichol and Dhariwal (2021), optionally conditioned on a small image and on numbers."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

import samestep
from samestep.recipes.graph.diffusion import layers
from samestep.recipes.graph.diffusion.layers import Attention, Downsample, Residual, Stage, Upsample
from samestep.recipes.graph.parts import Network
from samestep.serving import Traceable


class UNet(Network):
    """The diffusion U-Net: from a noisy image and its timestep to the noise and its variance."""

    def __init__(
        self,
        width: PositiveInt = 128,
        multipliers: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (1, 2, 2, 2),
        blocks: PositiveInt = 3,
        attention: Sequence[PositiveInt] = (2, 4),
        heads: PositiveInt = 4,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        channels: PositiveInt = 3,
        condition_channels: NonNegativeInt = 0,
        learn_variance: bool = True,
        form: Literal["openai", "dlas"] = "openai",
    ) -> None:
        super().__init__()
        _check_shape(width, multipliers, attention, heads)
        self.width, self.channels, self.condition_channels = width, channels, condition_channels
        self.stride = 2 ** (len(multipliers) - 1)
        self.time_embed = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width))

        def block(inputs: int, level: int, *, attends: bool | None = None) -> Stage:
            outputs = width * multipliers[level]
            stage = Stage(Residual(inputs, outputs, 4 * width, dropout))
            if 2**level in attention if attends is None else attends:
                stage.append(Attention(outputs, heads))
            return stage

        self.input_blocks = nn.ModuleList([Stage(layers.conv(channels + condition_channels, width))])
        skips, deepest = [width], len(multipliers) - 1
        for level, multiplier in enumerate(multipliers):
            for _ in range(blocks):
                self.input_blocks.append(block(skips[-1], level))
                skips.append(width * multiplier)
            if level < deepest:
                self.input_blocks.append(Stage(Downsample(skips[-1])))
                skips.append(skips[-1])
        now = skips[-1]
        self.middle_block = Stage(*block(now, deepest, attends=True), *block(now, deepest, attends=False))
        self.output_blocks = nn.ModuleList()
        for level in range(deepest, -1, -1):
            for _ in range(blocks + 1):
                self.output_blocks.append(stage := block(now + skips.pop(), level))
                now = width * multipliers[level]
            if level:
                stage.append(Upsample(now))
        last = layers.zeroed(layers.conv(now, 2 * channels if learn_variance else channels))
        self.out = nn.Sequential(layers.group_norm(now), nn.SiLU(), last)
        self.form = form
        for norm in self.modules() if form == "dlas" else ():
            if isinstance(norm, nn.GroupNorm):
                norm.num_groups = layers.dlas_groups(norm.num_channels)

    @property
    def assumption(self) -> str:
        taken, other = ("DL-Art-School", "openai") if self.form == "dlas" else ("OpenAI", "dlas")
        return f"A file does not show the norms' groups. Those of {taken} are taken; the others are form: {other}."

    def forward(self, noisy: Tensor, time: Tensor, *conditions: Tensor) -> Tensor:
        """A condition is an image, which is enlarged, or N×K numbers, a plane for each."""
        x = torch.cat([noisy, *(_as_planes(condition, noisy) for condition in conditions)], 1)
        self._check_input(x)
        return self.from_planes(x, time)

    def from_planes(self, x: Tensor, time: Tensor) -> Tensor:
        embedding = self.time_embed(layers.sinusoids(time, self.width).to(x.dtype))
        skips = []
        for stage in self.input_blocks:
            skips.append(x := stage(x, embedding))
        x = self.middle_block(x, embedding)
        for stage in self.output_blocks:
            x = stage(torch.cat([x, skips.pop()], 1), embedding)
        return self.out(x)

    def traceable(self) -> Traceable:
        side = 4 * self.stride
        inputs = {"noisy": torch.zeros(2, self.channels, side, side), "time": torch.zeros(2)}
        if self.condition_channels:
            inputs["conditions"] = torch.zeros(2, self.condition_channels, side, side)
        image_axes = {0: "batch", 2: "height", 3: "width"}
        free_axes = {name: image_axes if example.dim() == 4 else {0: "batch"} for name, example in inputs.items()}
        return Traceable(_WithPlanes(self), inputs, free_axes, ["prediction"])

    def _check_input(self, x: Tensor) -> None:
        if x.shape[1] != self.channels + self.condition_channels:
            raise samestep.InputError(
                f"The U-Net has channels={self.channels} and condition_channels={self.condition_channels}, but its "
                f"image and conditions have {x.shape[1]} channels together."
            )
        if x.shape[2] % self.stride or x.shape[3] % self.stride:
            raise samestep.InputError(
                f"The U-Net needs images whose sides are multiples of {self.stride}, not {x.shape[3]}×{x.shape[2]}. "
                "Change the data's size, or give the network fewer multipliers."
            )


class _WithPlanes(nn.Module):
    """For ONNX, whose inputs are fixed in number: the conditions come as one image of the noisy one's size."""

    def __init__(self, unet: UNet) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, noisy: Tensor, time: Tensor, conditions: Tensor | None = None) -> Tensor:
        return self.unet.from_planes(noisy if conditions is None else torch.cat([noisy, conditions], 1), time)


def _as_planes(condition: Tensor, like: Tensor) -> Tensor:
    if condition.dim() == 4:
        return functional.interpolate(condition, like.shape[2:], mode="bilinear")
    return condition.reshape(condition.shape[0], -1, 1, 1).to(like.dtype).expand(-1, -1, *like.shape[2:])


def _check_shape(width: int, multipliers: Sequence[int], attention: Sequence[int], heads: int) -> None:
    scales = [2**level for level in range(len(multipliers))]
    if unknown := set(attention).difference(scales):
        raise samestep.InputError(
            f"there is no level at 1/{min(unknown)} of the size. These multipliers give {scales}.", key="attention"
        )
    attended = [m for scale, m in zip(scales, multipliers, strict=True) if scale in attention or scale == scales[-1]]
    if width % 2 or any(width * multiplier % heads for multiplier in attended):
        raise samestep.InputError(
            f"{width} must be even, and make each attention layer a multiple of its {heads} heads.", key="width"
        )
