"""A job's metadata in the header of a safetensors file, which holds only text."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

_EXACT_KEY = "samestep.metadata"


def metadata_as_texts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Text stands as it is, for other programs, and all else as JSON. Where that would not be read back as it was
    given, such as the text "1.10" or the key `format`, one more entry has all of it as JSON."""
    given = {key: value for key, value in metadata.items() if not str(key).startswith("samestep.")}
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in given.items()}
    texts["format"] = "pt"
    if json.dumps(_from_texts(texts)) != (exact := json.dumps(dict(metadata))):
        texts[_EXACT_KEY] = exact
    return texts


def read_metadata(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, safetensors.SafetensorError), safetensors.safe_open(file, "np") as f:
        texts = f.metadata() or {}
        return json.loads(texts[_EXACT_KEY]) if _EXACT_KEY in texts else _from_texts(texts)
    return {}


def _from_texts(texts: Mapping[str, str]) -> dict[str, Any]:
    return {key: _from_json(text) for key, text in texts.items() if key != "format" and "samestep." not in str(key)}


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
