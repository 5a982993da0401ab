"""Two ways to keep buffers' values from the start of a phase: in flat tensors, or by copy-on-write."""

import contextlib

import torch
from torch import Tensor

from samestep.engine.buffers.mean import Mean, differs, is_averaged


class FlatGroup:
    """Small buffers of one data type. A few operations serve all of them, and none waits for a GPU."""

    def __init__(self, tensors: list[Tensor], are_statistics: list[bool]) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        self.start = tensors[0].new_zeros(sum(sizes))
        self.latest = torch.zeros_like(self.start)
        self.start_views, self._latest_views = (
            [piece.view(tensor.shape) for piece, tensor in zip(flat.split(sizes), tensors, strict=True)]
            for flat in (self.start, self.latest)
        )
        self._is_statistic: Tensor | bool = True
        if not all(are_statistics):
            self._is_statistic = (
                torch.tensor(are_statistics).repeat_interleave(torch.tensor(sizes)).to(self.start.device)
            )

    def snapshot(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        torch._foreach_copy_(self.start_views, tensors)
        if is_averaged(self.start.dtype):
            self.mean = Mean(self.start, self._is_statistic)

    def read_latest(self) -> None:
        torch._foreach_copy_(self._latest_views, self._tensors)

    def restore(self) -> None:
        torch._foreach_copy_(self._tensors, self.start_views)

    def write_latest(self) -> None:
        torch._foreach_copy_(self._tensors, self._latest_views)


class WatchedBuffer:
    """A large or sparse buffer. While nothing writes to it, it costs neither memory nor time.

    A version counter would miss writes through `.data` and inside kernels, so this uses copy-on-write storage.
    Memory that PyTorch shares with NumPy or with a file cannot have that, and is copied and compared.
    """

    def __init__(self) -> None:
        self._copy: Tensor | None = None
        self._copied: tuple[Tensor, int] | None = None

    def snapshot(self, tensor: Tensor) -> None:
        self._tensor, self._lazy = tensor, None
        if tensor.layout != torch.strided:
            if self._copied is None or self._copied[0] is not tensor or self._copied[1] != tensor._version:
                self._copy, self._copied = tensor.clone(), (tensor, tensor._version)
            return
        self._lazy = lazy_clone(tensor)
        if self._lazy is not None:
            self._copy = None
        else:
            self._copy = tensor.clone() if self._copy is None else self._copy.copy_(tensor)

    @property
    def start(self) -> Tensor:
        start = self._copy if self._lazy is None else self._lazy
        assert start is not None
        return start

    def has_changed(self) -> bool:
        tensor = self._tensor
        if self._copied is not None:
            return tensor._version != self._copied[1]
        if self._lazy is not None and torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
            return False
        return not torch.equal(tensor, self.start) and bool(differs(tensor, self.start).any())

    def restore(self) -> None:
        self._tensor.copy_(self.start)
        if self._copied is not None:
            self._copied = (self._tensor, self._tensor._version)

    def release(self) -> None:
        """Or a write between two phases would copy the buffer."""
        self._lazy = None


def lazy_clone(tensor: Tensor) -> Tensor | None:
    with contextlib.suppress(RuntimeError, AttributeError):
        storage = tensor.untyped_storage()
        # A write moves the tensor to new memory, which a NumPy view of it would not follow. Making one locks the size.
        if storage.resizable() or torch._C._storage_Use_Count(storage._cdata) <= 2:
            return tensor._lazy_clone()  # type: ignore[attr-defined]
    return None
