"""The host's own copy of a batch's lengths. With it, padding is left out without waiting for a GPU."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

ON_HOST = ":on_host"


def host_copies(batch: Mapping[str, Any]) -> dict[str, list[int]]:
    """To add to a batch. Lists are not moved to the device."""
    lengths = {name: value for name, value in batch.items() if isinstance(value, Tensor) and value.dim() == 1}
    return {f"{name}{ON_HOST}": value.tolist() for name, value in lengths.items() if str(name).endswith("_lengths")}


def with_host_lengths(batch: dict[str, Any]) -> dict[str, Any]:
    for name, value in batch.items():
        if (copy := batch.get(f"{name}{ON_HOST}")) is not None:
            remember(value, copy)
    return batch


def remember(lengths: Tensor, copy: list[int]) -> None:
    if lengths.is_cuda:
        vars(lengths).setdefault(ON_HOST, (lengths._version, copy))


def remembered(lengths: Tensor) -> list[int] | None:
    """Unless the tensor has been written to since."""
    version, copy = vars(lengths).get(ON_HOST, (None, None))
    return copy if copy is not None and version == lengths._version else None
