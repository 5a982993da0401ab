"""Reading audio files as mono samples at a chosen rate."""

import contextlib
import io
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

import samestep
from samestep.kit import FileKind, Listing
from samestep.recipes.common.extras import import_extra

_FORMAT_1_EXTENSIONS = (".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav")
AUDIO_EXTENSIONS = (*_FORMAT_1_EXTENSIONS, ".aifc", ".au", ".caf", ".oga", ".rf64", ".sph", ".w64", ".wave")
"""A file with another ending is judged by its content."""
Channels = Literal["first", "mean"]

_MARGIN_SECONDS = 0.25  # for the resampling filter, and for an MP3 decoder to settle after a seek
_BLOCK_SECONDS = 60
_UNKNOWN_LENGTH = 2**62


def libraries() -> tuple[ModuleType, ModuleType]:
    return import_extra("soundfile", "Reading audio", "audio"), import_extra("soxr", "Resampling audio", "audio")


def list_audio(folder: Path) -> list[Path]:
    with Listing(FileKind("audio", AUDIO_EXTENSIONS, _FORMAT_1_EXTENSIONS, _is_audio)) as listing:
        return list(map(Path, listing.files(folder)))


def _is_audio(path: str) -> bool:
    with contextlib.suppress(samestep.SampleError), _opened(path) as file:
        return not file.format.startswith("MAT")  # libsndfile takes any MATLAB matrix for sound
    return False


def _false_length(path: str | Path) -> range | None:
    """None if an MP3 file states its true length, in a first frame after any ID3 tag. Else the bytes to hide."""
    with Path(path).open("rb") as stream:
        head = stream.read(10)
        start = 10 + sum(byte << 7 * (3 - n) for n, byte in enumerate(head[6:])) if head.startswith(b"ID3") else 0
        stream.seek(start)
        if (tag := re.search(rb"(?:Xing|Info)...(.)....(....)", stream.read(2048), re.DOTALL)) is None:
            return range(0)
        if tag[1][0] & 3 != 3:  # it gives no count of bytes to check
            return None
        end = start + int.from_bytes(tag[2])
        if end > os.fstat(stream.fileno()).st_size + 2048:  # cut short
            return range(0)
        stream.seek(end)
        is_joined = re.match(rb"(TAG.{125})?(ID3|\xff[\xe0-\xff]).{2048}", stream.read(4096), re.DOTALL)
    return range(start + tag.start(), start + tag.start() + 4) if is_joined else None


class _Overstated(io.FileIO):
    """libsndfile guesses an MP3's missing length from the file's size and its first frame's bit rate, and stops there.

    With this file's size, the guess is too long at any bit rate, so it reads to the real end.
    """

    def __init__(self, path: str | Path, hidden: range) -> None:
        super().__init__(path)
        self._size, self._hidden = os.fstat(self.fileno()).st_size, hidden

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(offset + 63 * self._size if whence == os.SEEK_END else offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        if (start := self.tell()) > self._size:
            buffer[:] = bytes(len(buffer))  # it looks for a tag at the supposed end
            return len(buffer)
        count = super().readinto(buffer)
        for place in range(max(self._hidden.start - start, 0), min(self._hidden.stop - start, count)):
            buffer[place : place + 1] = b"\0"
        if len(buffer) <= 4:  # a frame's header, where the file may end
            return count
        buffer[count:] = bytes(len(buffer) - count)  # a last frame that was cut off
        return len(buffer)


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
            if file.format == "MP3" and (hidden := _false_length(path)) is not None:
                with _Overstated(path, hidden) as stream, soundfile.SoundFile(stream) as whole:
                    whole.guessed_frames = file.frames
                    yield whole
            else:
                yield file
    except OSError as error:
        raise samestep.SampleError(path, error.strerror or str(error)) from None
    except (soundfile.SoundFileError, TypeError):  # TypeError: named .raw, and so without a header
        raise samestep.SampleError(path, "the file is empty, damaged or in no known audio format") from None


def duration(path: str | Path) -> float:
    """In seconds, by the file's header. An MP3 file with none, or a false one, is decoded."""
    with _opened(path) as file:
        if not hasattr(file, "guessed_frames"):
            return file.frames / file.samplerate
        return sum(iter(lambda: len(file.read(1 << 20, dtype="int16")), 0)) / file.samplerate


def guessed_duration(path: str | Path) -> float:
    """As runs of format 1 have it."""
    with _opened(path) as file:
        return getattr(file, "guessed_frames", file.frames) / file.samplerate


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
