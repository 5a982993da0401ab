"""Reading audio files as mono samples at a chosen rate."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

import samestep
from samestep.kit import list_files
from samestep.recipes.common.extras import import_extra

AUDIO_EXTENSIONS = (".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav")
Channels = Literal["first", "mean"]

_MARGIN_SECONDS = 0.25  # for the resampling filter, and for an MP3 decoder to settle after a seek
_BLOCK_SECONDS = 60
_UNKNOWN_LENGTH = 2**62


def libraries() -> tuple[ModuleType, ModuleType]:
    return import_extra("soundfile", "Reading audio", "audio"), import_extra("soxr", "Resampling audio", "audio")


def list_audio(folder: Path) -> list[Path]:
    return list(map(Path, list_files(folder, AUDIO_EXTENSIONS)))


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[Any]:
    soundfile, _ = libraries()
    try:
        Path(path).open("rb").close()  # libsndfile would say only "System error"
        with soundfile.SoundFile(os.fsencode(path) if os.name == "posix" else path) as file:
            if file.frames == 0:
                raise samestep.SampleError(path, "the file holds no samples")
            if file.frames >= _UNKNOWN_LENGTH:
                raise samestep.SampleError(path, "the file does not state its length; encode it again, not to a pipe")
            yield file
    except OSError as error:
        raise samestep.SampleError(path, error.strerror or str(error)) from None
    except (soundfile.SoundFileError, TypeError):  # TypeError: named .raw, and so without a header
        raise samestep.SampleError(path, "the file is empty, damaged or in no known audio format") from None


def duration(path: str | Path) -> float:
    """In seconds, by the file's header."""
    with _opened(path) as file:
        return file.frames / file.samplerate


def read_span(path: str | Path, rate: int, channels: Channels, start: int, count: int) -> np.ndarray:
    """Samples `start` to `start + count` of the file at `rate`, or fewer at its end. Only that part is decoded."""
    with _opened(path) as file:
        own_rate = file.samplerate
        # Begin at an instant that both rates have a sample for, so that the span is a slice of the whole.
        instants = math.gcd(rate, own_rate)
        instant = max(0, math.floor((start / rate - _MARGIN_SECONDS) * instants))
        first = instant * own_rate // instants
        if first >= file.frames:
            return np.zeros(0, np.float32)
        if first:
            file.seek(first)
        last = math.ceil(((start + count) / rate + _MARGIN_SECONDS) * own_rate)
        block = file.read(last - first, dtype="float32", always_2d=True)
    mono = np.ascontiguousarray(block[:, 0]) if channels == "first" else block.mean(1)
    if not np.isfinite(mono).all():
        raise samestep.SampleError(path, "the file holds samples that are NaN or infinite")
    if own_rate != rate:
        mono = libraries()[1].resample(mono, own_rate, rate)
    skip = start - instant * rate // instants
    return mono[skip : skip + count]


def read_audio(path: str | Path, rate: int, channels: Channels) -> np.ndarray:
    """The whole file. It is decoded in blocks, so that a long one is never in memory with all its channels."""
    size = _BLOCK_SECONDS * rate
    blocks = []
    for start in itertools.count(0, size):
        blocks.append(read_span(path, rate, channels, start, size))
        if len(blocks[-1]) < size:
            break
    audio = np.concatenate(blocks)
    if not len(audio):
        raise samestep.SampleError(path, "the file holds no samples")
    return audio
