"""The discrete VAE of Tortoise and XTTS, under their names for its weights."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.audio.codebook import Codebook, Quantizer
from samestep.recipes.graph.audio.padding import NO_CODE, clip_mean, real_places, unpadded

# Tortoise's files also hold the running values of a loss that is never computed.
_UNUSED = "discrete_loss."


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv1d:
    """PyTorch's own start shrinks the signal in every layer, and then the codes long tell little but loudness."""
    conv = nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu" if kernel > 1 else "linear")
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


class _Down(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(_conv(inputs, outputs, 3, stride=2), nn.ReLU())


class _Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = _conv(inputs, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x.repeat_interleave(2, -1))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        last = _conv(width, width, 1)
        nn.init.zeros_(last.weight)
        self.net = nn.Sequential(_conv(width, width, 3), nn.ReLU(), _conv(width, width, 3), nn.ReLU(), last)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        return x + self.net[2:](self.net[:2](x) * real)


def _run(layers: nn.ModuleList, x: Tensor, real: Tensor) -> Tensor:
    """Padding is zeroed before each convolution, so a clip gets in any batch what it would get alone."""
    real = real[:, None]
    x = torch.where(real, x, 0)
    for layer in layers:
        x = layer(x, real) if isinstance(layer, _Residual) else layer(x)
        if x.shape[-1] != real.shape[-1]:
            real = real[..., ::2] if isinstance(layer, _Down) else real.repeat_interleave(2, -1)
        x = x * real
    return x


class SpeechVae(Quantizer):
    """Tortoise's discrete VAE, one code for four frames: returns the reconstruction, the codes and the commitment."""

    frames_per_code = 4

    def __init__(
        self,
        bands: PositiveInt = 80,
        width: PositiveInt = 512,
        blocks: NonNegativeInt = 3,
        codes: PositiveInt = 8192,
        code_width: PositiveInt = 512,
        decay: Annotated[float, Field(ge=0, lt=1)] = 0.99,
        revive_below: NonNegativeFloat = 0.1,
        form: Literal["tortoise", "dlas"] = "tortoise",
    ) -> None:
        super().__init__()
        self.bands, self.form = bands, form
        self.context_frames = 3 + 2 * blocks * self.frames_per_code
        inner = 2 * width
        reads_codes = form == "dlas" and not blocks  # its first enlargement does
        self.encoder = nn.ModuleList(
            [
                _Down(bands, width),
                _Down(width, inner),
                *(_Residual(inner) for _ in range(blocks)),
                _conv(inner, code_width, 1),
            ]
        )
        self.decoder = nn.ModuleList(
            [
                *([] if reads_codes else [_conv(code_width, inner, 1)]),
                *(_Residual(inner) for _ in range(blocks)),
                nn.Sequential(_Up(code_width if reads_codes else inner, inner), nn.ReLU()),
                nn.Sequential(_Up(inner, width), nn.ReLU()),
                _conv(width, bands, 1),
            ]
        )
        self.codebook = Codebook(codes, code_width, decay, revive_below)

    def forward(self, mel: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        vectors, codes = self._encode(mel, lengths)
        real = codes != NO_CODE
        if self.codebook.is_learning:
            places = real_places(mel, lengths, self.frames_per_code)
            self.codebook.learn(vectors.detach().flatten(0, 1)[places], codes.flatten()[places])
        quantized = self.codebook.replace(vectors, codes)
        commitment = clip_mean((vectors - quantized.detach()).square().mean(-1), real)
        return _run(self.decoder, quantized.mT, real)[..., : mel.shape[-1]], codes, commitment

    def encode(self, mel: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self._encode(mel, lengths)[1]

    def decode(self, codes: Tensor) -> Tensor:
        return _run(self.decoder, self.codebook.look_up(codes).mT, codes != NO_CODE)

    def _encode(self, mel: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        self.check_input(mel)
        real = unpadded(mel, lengths)
        vectors = _run(self.encoder, mel, real).mT
        nearest = self.codebook.closeness(vectors.flatten(0, 1)).argmax(1).reshape(vectors.shape[:2])
        return vectors, torch.where(real[:, :: self.frames_per_code], nearest, NO_CODE)

    def import_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in weights.items() if not name.startswith(_UNUSED)}

    def export_weights(self, weights: dict[str, Any], layout: str | None) -> dict[str, Any]:
        if layout not in (None, "tortoise", "dlas"):
            raise samestep.InputError(f"layout: '{layout}' is neither tortoise nor dlas.")
        if (layout or self.form) == "dlas":
            return weights
        return weights | {
            f"{_UNUSED}accumulator": torch.zeros(100, self.codebook.size),
            f"{_UNUSED}accumulator_index": torch.zeros(1, dtype=torch.int64),
            f"{_UNUSED}accumulator_filled": torch.zeros(1, dtype=torch.int64),
        }
