"""The log-mel spectrogram, computed on the device."""

import math
import pickle
from pathlib import Path

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.audio.padding import unpadded
from samestep.recipes.graph.lengths import remember, remembered

_LEAST_POWER = 1e-5
_QUIETEST, _LOUDEST = math.log(_LEAST_POWER), 4.82


class LogMel(nn.Module):
    """The log-mel spectrogram of mono audio; given the clips' lengths, also their numbers of frames.

    Centred Hann frames, power spectrum, HTK-scale bands of equal area, then ln(max(x, 1e-5)).
    """

    hann: Tensor
    filters: Tensor
    band_scales: Tensor

    def __init__(
        self,
        sample_rate: PositiveInt = 22050,
        bands: PositiveInt = 80,
        fft: PositiveInt = 1024,
        window: PositiveInt | None = None,
        hop: PositiveInt = 256,
        min_frequency: NonNegativeFloat = 0,
        max_frequency: PositiveFloat = 8000,
        normalize_window: bool = False,
        band_scales_file: Path | None = None,
        rescale: bool = False,
    ) -> None:
        super().__init__()
        if not min_frequency < max_frequency <= sample_rate / 2:
            raise samestep.InputError(
                f"It must lie above min_frequency, and at most at half the sample rate: {sample_rate / 2:g} Hz.",
                key="max_frequency",
            )
        if fft % 2 or (window or fft) > fft:
            raise samestep.InputError("It must be an even number, and no smaller than window.", key="fft")
        if rescale and band_scales_file:
            raise samestep.InputError("Use either rescale or band_scales_file.", key="rescale")
        self.sample_rate, self.fft, self.hop, self.rescale = sample_rate, fft, hop, rescale
        hann = torch.hann_window(window or fft)
        filters = _filters(sample_rate, fft, bands, min_frequency, max_frequency)
        scales = _read_band_scales(band_scales_file, bands) if band_scales_file else torch.ones(bands)
        self.register_buffer("hann", hann / hann.norm() if normalize_window else hann, persistent=False)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("band_scales", scales[:, None], persistent=False)

    def forward(self, audio: Tensor, lengths: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """From clips × samples to clips × bands × frames. The frames of padding are silence."""
        audio = audio.squeeze(1) if audio.dim() == 3 else audio
        if audio.dim() != 2:
            raise samestep.InputError(f"log_mel takes mono audio, clips × samples, but got {tuple(audio.shape)}.")
        # The power spans more orders of magnitude than fp16 holds.
        with torch.autocast(audio.device.type, enabled=False):
            mirrored = _mirror_ends(audio.to(self.hann.dtype), lengths, self.fft // 2)
            spectrum = torch.stft(
                mirrored, self.fft, self.hop, len(self.hann), self.hann, center=False, return_complex=True
            ).mT[..., : len(self.filters)]
            power = ((spectrum.real.square() + spectrum.imag.square()) @ self.filters).mT
        if lengths is None:
            return self._compress(power)
        frames = 1 + lengths // self.hop
        if (on_host := remembered(lengths)) is not None:
            remember(frames, [1 + length // self.hop for length in on_host])
        return self._compress(power * unpadded(power, frames)[:, None]), frames

    def _compress(self, power: Tensor) -> Tensor:
        mel = power.clamp(min=_LEAST_POWER).log().contiguous()
        return (mel - _QUIETEST) * (2 / (_LOUDEST - _QUIETEST)) - 1 if self.rescale else mel / self.band_scales


def _mirror_ends(audio: Tensor, lengths: Tensor | None, margin: int) -> Tensor:
    """Each clip is mirrored at its own end, so that its frames do not depend on the padding that its batch needs."""
    ends = unpadded(audio, lengths).sum(1, keepdim=True)
    offsets = torch.arange(margin, device=audio.device).expand(len(audio), -1)
    outside = torch.cat([offsets - margin, offsets + ends], 1)
    period = (2 * ends - 2).clamp(min=1)  # a clip shorter than the margin is mirrored again and again
    inside = torch.minimum(outside % period, -outside % period)
    return nn.functional.pad(audio, (margin, margin)).scatter_(1, outside + margin, audio.gather(1, inside))


def _filters(sample_rate: int, fft: int, bands: int, lowest: float, highest: float) -> Tensor:
    """Frequency bins × bands, without the bins above the last band."""
    low, high = (math.log1p(frequency / 700) for frequency in (lowest, highest))
    corners = 700 * torch.linspace(low, high, bands + 2, dtype=torch.float64).expm1()
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = torch.arange(int(highest * fft / sample_rate) + 1, dtype=torch.float64)[:, None] * (sample_rate / fft)
    triangles = torch.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clamp(min=0)
    return (triangles * 2 / (right - left)).to(torch.get_default_dtype())


def _read_band_scales(file: Path, bands: int) -> Tensor:
    """Tortoise's `mel_norms.pth` is one bare tensor, and no state dict."""
    try:
        scales = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise samestep.InputError(f"Cannot read {file}: {error.strerror}.", key="band_scales_file") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError):
        scales = None
    if not isinstance(scales, Tensor) or scales.shape != (bands,) or not (scales.isfinite() & (scales != 0)).all():
        raise samestep.InputError(
            f"{file} must be a PyTorch file with one tensor: a number other than 0 for each of the {bands} bands.",
            key="band_scales_file",
        )
    return scales.detach().to(torch.get_default_dtype())
