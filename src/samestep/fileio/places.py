"""A place for a run is a local path or a URL."""

import os
import re
from pathlib import Path


def is_url(place: str) -> bool:
    return re.match(r"\w[\w+.-]+://", place) is not None


def folder_name(name: str) -> str:
    """Any text as one part of a path."""
    return re.sub(r"[^\w.-]+", "_", name).strip(".")[:200] or "_"


def absolute_place(place: str | os.PathLike[str]) -> str:
    text = os.fspath(place).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else str(Path(text).expanduser().absolute())
