"""A tensor that is still in its file. A model on the meta device is given these, and reads each when its turn comes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_SMALLEST_BYTES = 64 << 10


class Unread(Tensor):
    """Any operator reads it and keeps its values, so code that loads weights need not know of it."""

    _read: Callable[[], Tensor]
    _kept: Tensor | None

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> "Unread":
        tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._read, tensor._kept = read, None
        return tensor

    def read(self) -> Tensor:
        return self._read() if self._kept is None else self._kept

    def _keep(self) -> Tensor:
        self._kept = self.read()
        return self._kept

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].shape, args[0].dtype, args[0].read)
        args, kwargs = tree_map_only(cls, cls._keep, (args, kwargs or {}))
        return operator(*args, **kwargs)


def unread_if_large(name: str, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
    """What lies inside another value, such as a module's extra state, is read at once."""
    is_large = torch.Size(shape).numel() * dtype.itemsize >= _SMALLEST_BYTES
    return Unread(shape, dtype, read) if is_large and "/" not in name and not name.endswith("_extra_state") else read()
