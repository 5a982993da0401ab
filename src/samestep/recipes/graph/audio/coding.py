"""Codes from a trained quantiser: for another network's training, and for `samestep predict`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from samestep.recipes.graph.audio.codebook import Quantizer
from samestep.recipes.graph.audio.files import Channels, libraries, list_audio, read_audio
from samestep.recipes.graph.audio.mel import LogMel
from samestep.recipes.graph.audio.padding import NO_CODE
from samestep.recipes.graph.parts import Injector
from samestep.serving import Answer, Predictor

_FRAMES_AT_ONCE = 2048


class DiscreteToken(Injector):
    """The codes that a frozen quantiser gives a mel; given the mel's lengths, also theirs."""

    def __init__(self, network: Quantizer, padding: int = NO_CODE) -> None:
        super().__init__()
        self.network, self.padding = network, padding

    @torch.no_grad()
    def forward(self, mel: Tensor, lengths: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        codes = self.network.encode(mel, lengths)
        codes = torch.where(codes == NO_CODE, self.padding, codes)
        return codes if lengths is None else (codes, self.network.count_codes(lengths))


class AudioCodes(Predictor):
    """The codes of each audio file, whatever its length."""

    def __init__(self, network: Quantizer, mel: LogMel, channels: Channels = "first") -> None:
        libraries()
        self.network, self.mel, self.channels = network, mel, channels

    def find(self, folder: Path) -> Sequence[Path]:
        return list_audio(folder)

    def read(self, path: Path) -> np.ndarray:
        return read_audio(path, self.mel.sample_rate, self.channels)

    def answer(self, samples: Sequence[np.ndarray]) -> Sequence[Answer]:
        rate = self.mel.sample_rate
        return [Answer({"seconds": round(len(audio) / rate, 3), "codes": self._codes(audio)}) for audio in samples]

    def _codes(self, audio: np.ndarray) -> list[int] | list[list[int]]:
        """In windows, which overlap by all that a code can see: the result is that of one pass over the file."""
        stride = self.mel.hop * self.network.frames_per_code
        margin = math.ceil((self.network.context_frames * self.mel.hop + self.mel.fft // 2) / stride)
        at_once = _FRAMES_AT_ONCE // self.network.frames_per_code
        pieces = []
        for first in range(0, len(audio) // stride + 1, at_once):
            lead = min(first, margin)
            window = torch.from_numpy(audio[(first - lead) * stride : (first + at_once + margin) * stride])
            codes = self.network.encode(self.mel(window[None].to(self.mel.hann.device)))
            pieces.append(codes[0, ..., lead : lead + at_once].cpu())
        return torch.cat(pieces, -1).movedim(-1, 0).tolist()
