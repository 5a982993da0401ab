"""Data sets of audio clips: a folder of files, or a list with transcripts."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

import samestep
from samestep.recipes.common.folders import PackedPaths
from samestep.recipes.graph.audio import listing
from samestep.recipes.graph.audio.files import AUDIO_EXTENSIONS, Channels, libraries, list_audio, read_audio, read_span
from samestep.recipes.graph.hold_out import Share, count_held_out, shuffle_key
from samestep.recipes.graph.parts import Dataset

logger = logging.getLogger(__name__)

_CACHED_SECONDS = 10  # of a longer file, decoding just the crop costs less than a miss of the cache


class _Stretch(NamedTuple):
    """The part of a file that a data set may use, in samples: all of it, unless it is the only file."""

    file: Path
    start: int
    stop: int


@samestep.cached
def _short_file(path: str, rate: int, channels: Channels) -> np.ndarray:
    return read_audio(path, rate, channels)


class AudioFolder(Dataset):
    """The audio files under a folder, as mono `audio` with `audio_lengths`; a long file gives many crops."""

    gives: tuple[str, ...] = ("audio", "audio_lengths")

    def __init__(
        self,
        data: Path,
        training: bool = True,
        hold_out: bool = False,
        sample_rate: PositiveInt = 22050,
        channels: Channels = "first",
        crop: PositiveInt | None = None,
        max_seconds: PositiveFloat | None = None,
        exclude_file: Path | None = None,
        val_share: Share = 0.1,
    ) -> None:
        libraries()
        self.training, self.sample_rate, self.channels, self.crop = training, sample_rate, channels, crop
        self.root, files = self._find(data)
        stretches = self._measure(files, data, max_seconds, exclude_file)
        stretches = self._own_part(stretches, val_share) if hold_out else stretches
        self.files = PackedPaths(stretch.file for stretch in stretches)
        self.spans = np.array([(start, stop) for _, start, stop in stretches], np.int64)
        sizes = self.spans[:, 1] - self.spans[:, 0]
        crops = sizes / crop if crop else np.ones(len(sizes))
        # Validation covers each file once. Training draws about as much from it in an epoch.
        self.pieces = np.maximum(np.rint(crops) if training else np.ceil(crops), 1).astype(np.int64)
        self.ends = self.pieces.cumsum()

    def _find(self, data: Path) -> tuple[Path, list[Path]]:
        if not data.is_dir():
            problem = f"{data} is not a folder" if data.exists() else f"There is no folder {data}"
            raise samestep.InputError(f"{problem}. Name a folder of audio files; audio_list reads a list.", key="data")
        if not (files := list_audio(data)):
            raise samestep.InputError(f"{data} has no audio files ({' '.join(AUDIO_EXTENSIONS)}).", key="data")
        return data, files

    def _measure(
        self, files: list[Path], data: Path, max_seconds: float | None, exclude_file: Path | None
    ) -> list[_Stretch]:
        if exclude_file and not (files := listing.without_excluded(files, self.root, exclude_file)):
            raise samestep.InputError(f"{exclude_file} excludes every file of {data}.", key="exclude_file")
        stretches = [
            _Stretch(file, 0, int(seconds * self.sample_rate + 0.5))
            for file, seconds in zip(files, listing.durations(files, data), strict=True)
            if max_seconds is None or seconds <= max_seconds
        ]
        if not stretches:
            raise samestep.InputError(f"Every file of {data} is longer than {max_seconds:g} s.", key="max_seconds")
        if self.training and len(stretches) < len(files):
            logger.info(
                "%d of the %d files are over max_seconds, and left out.", len(files) - len(stretches), len(files)
            )
        return stretches

    def _own_part(self, stretches: list[_Stretch], val_share: float) -> list[_Stretch]:
        """Whole files are held out, unless there is only one."""
        if len(stretches) == 1:
            file, _, stop = stretches[0]
            cut = round(stop * (1 - val_share))
            own = [_Stretch(file, 0, cut) if self.training else _Stretch(file, cut, stop)]
            what = f"the last {val_share:.0%} of the only file is"
        else:
            count = count_held_out(len(stretches), val_share)
            held = set(
                sorted(stretches, key=lambda stretch: shuffle_key(listing.name_in(self.root, stretch.file)))[:count]
            )
            own = [stretch for stretch in stretches if (stretch in held) != self.training]
            what = f"{count} of the {len(stretches)} files are"
        if not self.training:
            logger.info("There is no options.val_data, so %s held out (options.dataset.val_share).", what)
        return own

    def __len__(self) -> int:
        return int(self.ends[-1])

    def _locate(self, index: int) -> tuple[_Stretch, int, int]:
        """The stretch, which of its pieces this is, and how many it has."""
        number = int(self.ends.searchsorted(index, side="right"))
        pieces = int(self.pieces[number])
        stretch = _Stretch(Path(self.files[number]), *self.spans[number].tolist())
        return stretch, index - int(self.ends[number]) + pieces, pieces

    def file_of(self, index: int) -> str:
        return str(self._locate(index)[0][0])

    def length(self, index: int) -> int:
        (_, start, stop), piece, pieces = self._locate(index)
        size = stop - start
        if self.training:
            return min(size, self.crop or size)
        return size * (piece + 1) // pieces - size * piece // pieces

    def __getitem__(self, index: int) -> dict[str, Any]:
        (file, start, stop), piece, pieces = self._locate(index)
        count = self.length(index)
        if self.training:
            places = stop - start - count + 1
            start += (piece * places + int(torch.randint(places, ()))) // pieces
        else:
            start += (stop - start) * piece // pieces
        if stop <= _CACHED_SECONDS * self.sample_rate:
            clip = _short_file(str(file), self.sample_rate, self.channels)[start : start + count]
        else:
            clip = read_span(file, self.sample_rate, self.channels, start, count)
        if not len(clip):
            raise samestep.SampleError(file, "the file is shorter than its header says")
        audio = np.zeros(self.crop or len(clip), np.float32)
        audio[: len(clip)] = clip
        counters = {"seconds": len(clip) / self.sample_rate, "files": listing.name_in(self.root, file)}
        return {"audio": torch.from_numpy(audio), "audio_lengths": len(clip), "counters": counters}


class AudioList(AudioFolder):
    """The clips of an LJSpeech-style list, with lines of `FILE|text`: as `audio_folder`, and their `text`."""

    gives = (*AudioFolder.gives, "text")

    def _find(self, data: Path) -> tuple[Path, list[Path]]:
        file = data / "metadata.csv" if data.is_dir() else data
        self.texts = listing.read_transcripts(file)
        if not self.texts:
            raise samestep.InputError(f"The list {file} is empty.", key="data")
        return file.parent, list(self.texts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return super().__getitem__(index) | {"text": self.texts[self._locate(index)[0].file]}
