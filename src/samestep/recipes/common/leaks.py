"""Images that are both trained on and scored."""

import hashlib
import itertools
import logging
import os
from collections.abc import Mapping, Sequence

# There may be millions of files, and paths as text take a fraction of the time.
# ruff: noqa: PTH100, PTH123, PTH202

logger = logging.getLogger(__name__)

SIDES = {"train": "training", "val": "validation", "test": "the test"}
_MOST_FILES_TO_COMPARE = 50_000


def warn_of_shared_files(files: Mapping[str, Sequence[str]]) -> None:
    """`files` is by split."""
    identity = _identities([file for own in files.values() for file in own])
    for first, second in itertools.combinations(files, 2):
        seen = {identity[file]: file for file in files[first]}
        if twice := [file for file in files[second] if identity[file] in seen]:
            twin = seen[identity[twice[0]]]
            logger.warning(
                "%d image(s) are in both %s and %s, such as %s%s, so the scores are too good. Keep each on one side.",
                *(len(twice), SIDES[first], SIDES[second], twice[0]),
                "" if twin == twice[0] else f" (the same as {twin})",
            )


def _identities(files: Sequence[str]) -> dict[str, object]:
    """Copies are alike. In a very large set, where looking at each file takes long, only equal paths are."""
    identity: dict[str, object] = {file: os.path.abspath(file) for file in files}
    if len(files) > _MOST_FILES_TO_COMPARE:
        return identity
    by_size: dict[int, list[str]] = {}
    for file in filter(os.path.isfile, identity):
        by_size.setdefault(os.path.getsize(file), []).append(file)
    for size, alike in by_size.items():
        # A look at the middle tells most files apart, also where all have one size.
        for twins in _alike_in(alike, size // 2, 4096) if size else ():
            for copies in _alike_in(twins, 0, size):
                identity |= dict.fromkeys(copies, identity[copies[0]])
    return identity


def _alike_in(files: list[str], start: int, length: int) -> list[list[str]]:
    by_digest: dict[bytes, list[str]] = {}
    for file in files if len(files) > 1 else ():
        try:
            with open(file, "rb") as stream:
                stream.seek(start)
                by_digest.setdefault(hashlib.blake2b(stream.read(length)).digest(), []).append(file)
        except OSError:  # it is named when it is read
            continue
    return [alike for alike in by_digest.values() if len(alike) > 1]
