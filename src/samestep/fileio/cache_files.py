"""Files that can be made again, and that several processes may write at once."""

import contextlib
import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


def write_atomically(path: Path, content: bytes) -> None:
    """Writers that race each publish a whole file. Unlike a checkpoint, it is not flushed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "samestep"


def cache_path(prefix: str, key: bytes) -> Path:
    return cache_folder() / f"{prefix}{hashlib.sha256(key).hexdigest()[:24]}.json"


def save_cache(path: Path, content: Any) -> None:
    try:
        write_atomically(path, json.dumps(content).encode())
    except OSError as error:
        logger.warning("Cannot write %s: %s. XDG_CACHE_HOME names another place.", path, error.strerror)
