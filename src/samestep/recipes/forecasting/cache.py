"""Preprocessed scenes on disk, one safetensors file each."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy

from samestep.kit import write_atomically
from samestep.recipes.forecasting.scene import Scene

_FORMAT = 1  # raise it when preprocessing gives other arrays
_SEAL = "seal"


def make_key(settings: str, contents: Iterable[bytes]) -> bytes:
    """From the source files' bytes and not their dates, so that a copied data set keeps its cache."""
    digests = b"".join(hashlib.sha256(content).digest() for content in contents)
    return f"{_FORMAT} {settings}".encode() + digests


def _seal(key: bytes, arrays: dict[str, np.ndarray]) -> bytes:
    """Covers the arrays too: an entry that is damaged fails the same check as one that is out of date."""
    digest = hashlib.sha256(key)
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.digest()


def load(path: Path, key: bytes) -> Scene | None:
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        seal = arrays.pop(_SEAL)
    except (OSError, KeyError, ValueError, TypeError, safetensors.SafetensorError):
        return None
    if seal.tobytes() != _seal(key, arrays):
        return None
    return Scene(**{**arrays, "track_ids": np.array(json.loads(arrays["track_ids"].tobytes()))})


def save(path: Path, key: bytes, scene: Scene) -> None:
    """Writers that race all write the same bytes."""
    ids = np.frombuffer(json.dumps(scene.track_ids.tolist()).encode(), np.uint8)
    arrays = {name: np.ascontiguousarray(array) for name, array in scene._replace(track_ids=ids)._asdict().items()}
    content = safetensors.numpy.save({**arrays, _SEAL: np.frombuffer(_seal(key, arrays), np.uint8)})
    write_atomically(path, content)
