"""A floating-point number that any micro-batch changed becomes a mean, and the others keep their bits.

The mean is over all micro-batches, as batch norm needs. But a number that was not finite, or lies in a non-persistent
buffer, is most likely being filled in, and takes the mean over those micro-batches that changed it.
"""

import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_averaged(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize in _BITS


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def differs(latest: Tensor, start: Tensor) -> Tensor:
    """By their bits, so that a NaN equals itself."""
    if not is_averaged(start.dtype):
        return latest != start
    return latest.view(_BITS[start.element_size()]) != start.view(_BITS[start.element_size()])


class Mean:
    def __init__(self, start: Tensor, is_statistic: Tensor | bool) -> None:
        self._start, self._is_statistic = start, is_statistic
        self._over_all = (start - start == 0) & is_statistic
        self._unchanged = torch.where(self._over_all, start, 0)

    def term(self, latest: Tensor) -> Tensor:
        """One micro-batch's part of the sum: what each number adds to the mean, and whether it changed."""
        changed = differs(latest, self._start)
        return torch.stack([torch.where(changed, latest, self._unchanged), changed]).to(wide(latest.dtype))

    def with_unchanged(self, total: Tensor, num_micro_batches: Tensor | float) -> Tensor:
        """The sum, with that many more micro-batches that changed nothing."""
        return torch.stack([total[0] + self._unchanged.to(total.dtype) * num_micro_batches, total[1]])

    def is_finite(self, total: Tensor) -> Tensor:
        """Batch norm's variance can overflow where its output does not. A cache may hold infinities, as a mask does."""
        values = torch.where(total[1] > 0, total[0], 0)
        if self._is_statistic is not True:
            values = torch.where(values.isinf() & ~torch.as_tensor(self._is_statistic, device=values.device), 0, values)
        return values.abs().amax() < torch.inf

    def value(self, total: Tensor, num_micro_batches: Tensor | float, accept: Tensor | bool) -> Tensor:
        mean = total[0] / torch.where(self._over_all, num_micro_batches, total[1])
        return torch.where((total[1] > 0) & accept, mean.to(self._start.dtype), self._start)
