"""Published weights as a local file. A cached file is used without asking any server."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path

import torch

import samestep

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60


def from_url(url: str) -> Path:
    """Shares its cache with torchvision."""
    file = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not file.is_file():
        logger.info("Downloading %s", url)
        checksum = torch.hub.HASH_REGEX.search(file.name)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with _socket_timeout():
                torch.hub.download_url_to_file(url, str(file), checksum[1] if checksum else None, progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise _unavailable(url, error) from None
    return file


def from_hub(repository: str, filename: str | None) -> Path:
    """Shares its cache with timm."""
    import huggingface_hub as hub

    repository, _, revision = repository.partition("@")
    filename = filename or "model.safetensors"
    cached = hub.try_to_load_from_cache(repository, filename, revision=revision or None)
    if isinstance(cached, str):
        return Path(cached)
    logger.info("Downloading %s from the Hugging Face hub.", repository)
    try:
        return Path(hub.hf_hub_download(repository, filename, revision=revision or None))
    except Exception as error:  # the kinds depend on the HTTP library of the hub's client
        raise _unavailable(f"{filename} of {repository} from the Hugging Face hub", error) from None


@contextlib.contextmanager
def _socket_timeout() -> Iterator[None]:
    """torch.hub sets none, and a firewall that drops packets would hang the run."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def _unavailable(what: str, error: Exception) -> samestep.InputError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return samestep.InputError(
        f"Cannot download {what}: {cause}\n"
        "Fetch the file elsewhere and name it in the option `weights`, or set the option `pretrained` to false."
    )
