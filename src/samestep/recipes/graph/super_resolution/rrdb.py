"""ESRGAN's generator (Wang et al., 2018), and a light form of it for the CPU."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

import samestep
from samestep.recipes.graph.parts import Network
from samestep.recipes.graph.super_resolution.bicubic import cubic
from samestep.recipes.graph.super_resolution.layouts import LAYOUTS, public_names
from samestep.serving import Traceable

_ENLARGEMENTS = {1: (), 2: (2,), 3: (3,), 4: (2, 2), 8: (2, 2, 2)}


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _activated(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.2, inplace=True)


class DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int, gain: float) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3, self.conv4 = (_conv(width + n * growth, growth) for n in range(4))
        self.conv5 = _conv(width + 4 * growth, width)
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        seen = x
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            seen = torch.cat([seen, _activated(conv(seen))], 1)
        return torch.add(x, self.conv5(seen), alpha=self.gain)


class ResidualInResidual(nn.Module):
    def __init__(self, width: int, growth: int, gain: float) -> None:
        super().__init__()
        self.rdb1, self.rdb2, self.rdb3 = (DenseBlock(width, growth, gain) for _ in range(3))
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.rdb3(self.rdb2(self.rdb1(x))), alpha=self.gain)


class _Enlarger(Network):
    def traceable(self) -> Traceable:
        example = torch.zeros(2, 3, 16, 24, device=next(self.parameters()).device)
        return Traceable(self, {"images": example}, {"images": {0: "batch", 2: "height", 3: "width"}}, ["enlarged"])


class RRDB(_Enlarger):
    """ESRGAN's generator, from RGB in [0, 1] to the same at `scale` times the size. It loads all public layouts."""

    def __init__(
        self,
        width: PositiveInt = 64,
        growth: PositiveInt = 32,
        blocks: PositiveInt = 23,
        scale: Literal[1, 2, 3, 4, 8] = 4,
        form: Literal["esrgan", "dlas", "unshuffled"] = "esrgan",
    ) -> None:
        super().__init__()
        if form == "unshuffled" and scale > 2:
            raise samestep.InputError("this form has the scales 1 and 2 only.", key="form")
        self.form, self._scale = form, scale
        self._folding = 4 // scale if form == "unshuffled" else 1
        self._factors = _ENLARGEMENTS[scale * self._folding]
        if form == "dlas":  # it keeps both convolutions at any scale
            self._factors = (*self._factors, 1, 1)[: max(len(self._factors), 2)]
        self.conv_first = _conv(3 * self._folding**2, width)
        self.body = nn.Sequential(*(ResidualInResidual(width, growth, gain=0.2) for _ in range(blocks)))
        self.conv_body = _conv(width, width)
        for number, _ in enumerate(self._factors, 1):
            self.add_module(f"conv_up{number}", _conv(width, width))
        self.conv_hr = _conv(width, width)
        self.conv_last = _conv(width, 3)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            else:
                nn.init.kaiming_normal_(parameter).detach().mul_(0.1)

    def forward(self, images: Tensor) -> Tensor:
        if self._folding == 1:
            return self._enlarge(self.features(images))
        height, width = images.shape[-2:]
        padded = F.pad(images, (0, -width % self._folding, 0, -height % self._folding), "replicate")
        enlarged = self._enlarge(self.features(F.pixel_unshuffle(padded, self._folding)))
        return enlarged[..., : height * self._scale, : width * self._scale]

    def features(self, images: Tensor) -> Tensor:
        first = self.conv_first(images)
        body = self.body(first)
        return (body if self.form == "dlas" else first) + self.conv_body(body)

    def _enlarge(self, x: Tensor) -> Tensor:
        for number, factor in enumerate(self._factors, 1):
            x = _activated(getattr(self, f"conv_up{number}")(F.interpolate(x, scale_factor=factor)))
        return self.conv_last(_activated(self.conv_hr(x)))

    def _take_form_of(self, first_weight: Any) -> None:
        """BasicSR's files for ×2 and ×1 show their form, by the inputs of the first layer. So do a run's own."""
        folding, like = 4 // self._scale, self.conv_last.weight
        if self.form != "esrgan" or folding < 2 or getattr(first_weight, "shape", ())[1:2] != (3 * folding**2,):
            return
        width = self.conv_first.out_channels
        self.form, self._folding, self._factors = "unshuffled", folding, _ENLARGEMENTS[4]
        for name, inputs in (("conv_first", 3 * folding**2), ("conv_up1", width), ("conv_up2", width)):
            self.add_module(name, _conv(inputs, width).to(like).requires_grad_(like.requires_grad).train(self.training))

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._take_form_of(state_dict.get(f"{prefix}conv_first.weight"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def assumption(self) -> str:
        if self.form == "unshuffled":
            return ""
        taken, other = ("DL-Art-School", "esrgan") if self.form == "dlas" else ("ESRGAN and BasicSR", "dlas")
        return f"A file does not show RRDB's long skip. That of {taken} is taken; the other is form: {other}."

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        self._take_form_of(weights.get("conv_first.weight"))
        own = {public: key for layout in LAYOUTS for key, public in self._names_in(layout).items()}
        return {own.get(key, key): value for key, value in weights.items()}

    def export_weights(self, weights: dict[str, Any], layout: str | None) -> dict[str, Any]:
        if layout is not None and layout not in (*LAYOUTS, "dlas"):
            raise samestep.InputError(f"layout: '{layout}' is none of {', '.join(LAYOUTS)}, dlas.")
        if layout is not None and (layout == "dlas") != (self.form == "dlas"):
            raise samestep.InputError(
                f"layout: this network has form: {self.form}. The programs that read '{layout}' have another long "
                "skip, and would load the file and give worse images. Leave it out for the network's own keys."
            )
        names = self._names_in(layout if layout in LAYOUTS else LAYOUTS[0])
        return {names[key]: value for key, value in weights.items()}

    def _names_in(self, layout: str) -> dict[str, str]:
        return public_names(self.state_dict(), layout, len(self.body), len(self._factors))


class LightRRDB(_Enlarger):
    """RRDB blocks that correct the bicubic enlargement. No layer runs at the large size, so it suits a CPU."""

    bicubic: Tensor

    def __init__(
        self, width: PositiveInt = 48, growth: PositiveInt = 24, blocks: PositiveInt = 1, scale: PositiveInt = 4
    ) -> None:
        super().__init__()
        self.scale = scale
        self.conv_first = _conv(3, width)
        # The published gain of 0.2 steadies 23 blocks, and only slows one or two.
        self.body = nn.Sequential(*(ResidualInResidual(width, growth, gain=0.5) for _ in range(blocks)))
        self.conv_last = _conv(width, 3 * scale**2)
        for name, parameter in self.named_parameters():
            if name.endswith("bias") or name.startswith("conv_last"):  # it starts as the bicubic enlargement
                nn.init.zeros_(parameter)
        self.register_buffer("bicubic", _bicubic_filters(scale), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # The layers see numbers of about 1, in and out, so that one learning rate fits them all.
        detail = self.conv_last(self.body(self.conv_first((images - 0.5) * 4)))
        with torch.autocast(images.device.type, enabled=False):  # bfloat16 cannot hold 8-bit colours
            smooth = F.conv2d(F.pad(images.to(self.bicubic.dtype), (2, 2, 2, 2), "replicate"), self.bicubic)
        return F.pixel_shuffle(torch.add(smooth, detail, alpha=0.05), self.scale)


def _bicubic_filters(scale: int) -> Tensor:
    """A 5×5 filter for each colour and each place within an enlarged pixel: far quicker than `F.interpolate`."""
    taps = cubic((np.arange(scale)[:, None] + 0.5) / scale - 0.5 - np.arange(-2, 3))
    return torch.from_numpy(np.einsum("cd,iy,jx->cijdyx", np.eye(3), taps, taps).reshape(-1, 3, 5, 5)).float()
