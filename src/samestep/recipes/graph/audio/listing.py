"""Which files a data set has, and how long they are."""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import samestep
from samestep.kit import began_in_format_1, cache_path, normal_name, save_cache
from samestep.recipes.graph.audio.files import AUDIO_EXTENSIONS, duration, guessed_duration

logger = logging.getLogger(__name__)

_WORTH_CACHING = 2000


def _lines(file: Path, key: str) -> list[tuple[int, str]]:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise samestep.InputError(f"Cannot read the list {file}: {error.strerror}.", key=key) from None
    except UnicodeDecodeError:
        raise samestep.InputError(f"The list {file} is not UTF-8 text.", key=key) from None
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_transcripts(file: Path) -> dict[Path, str]:
    """Lines of `NAME|text` or `NAME|text|normalised text`. A name without an extension is `wavs/NAME.wav`."""
    texts: dict[Path, str] = {}
    for number, line in _lines(file, "data"):
        name, *columns = (column.strip() for column in line.split("|"))
        if not name or not columns:
            raise samestep.InputError(f"{file}, line {number}: expected FILE|text, but found {line[:60]!r}.")
        name = name.replace("\\", "/")
        is_whole = name.lower().endswith(AUDIO_EXTENSIONS) or ("." in name and (file.parent / name).is_file())
        clip = file.parent / (name if is_whole else f"wavs/{name}.wav")
        if clip in texts:
            raise samestep.InputError(f"{file}, line {number}: {name} is listed twice. Remove one of the lines.")
        texts[clip] = columns[1] if len(columns) > 1 and columns[1] else columns[0]
    return texts


def name_in(root: Path, file: Path) -> str:
    """The same on every machine, wherever the folder lies."""
    return normal_name((file.relative_to(root) if file.is_relative_to(root) else file).as_posix())


def without_excluded(files: Sequence[Path], root: Path, exclude_file: Path) -> list[Path]:
    """A line is a file's path, absolute or from `root`."""
    lines = _lines(exclude_file, "exclude_file")
    excluded = {name_in(root, Path(line.replace("\\", "/"))) for _, line in lines}
    kept = [file for file in files if name_in(root, file) not in excluded]
    if lines and len(kept) == len(files):
        logger.warning("%s names no file of %s. Its lines are paths, absolute or from that folder.", exclude_file, root)
    return kept


def durations(files: Sequence[Path], source: Path) -> list[float]:
    """In seconds, and 0 for a file that cannot be read. Those of a large set are kept for later runs."""
    guesses = any(file.suffix.lower() == ".mp3" for file in files) and began_in_format_1()
    measure = partial(_duration_or_zero, guessed_duration if guesses else duration)
    if len(files) < _WORTH_CACHING:
        return list(map(measure, files))
    cache = cache_path("audio/" if guesses else "audio/measured-", os.fsencode(source.resolve()))
    known: dict[str, float] = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        known = {stamp: float(seconds) for stamp, seconds in dict(json.loads(cache.read_bytes())).items()}
    stamps = [_stamp(file) for file in files]
    new = {stamp: file for stamp, file in zip(stamps, files, strict=True) if not known.get(stamp)}
    with ThreadPoolExecutor(8) as pool:
        known.update(zip(new, pool.map(measure, new.values()), strict=True))
    if any(known[stamp] for stamp in new):
        save_cache(cache, {stamp: known[stamp] for stamp in stamps})
    return [known[stamp] for stamp in stamps]


def _duration_or_zero(measure: Callable[[Path], float], file: Path) -> float:
    try:
        return measure(file)
    except samestep.SampleError:  # raised again when the file is read, where `bad_samples` decides
        return 0


def _stamp(file: Path) -> str:
    try:
        status = file.stat()
    except OSError:
        return str(file)
    return f"{status.st_size} {status.st_mtime_ns} {file}"
