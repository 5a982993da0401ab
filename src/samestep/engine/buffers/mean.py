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
        self._over_all, self._unchanged = start - start == 0, start.nan_to_num(0, 0, 0)
        if is_statistic is not True:
            self._over_all &= is_statistic
            self._unchanged.masked_fill_(~self._over_all, 0)

    def term(self, latest: Tensor) -> Tensor:
        """One micro-batch's part of the sum: what each number adds to the mean, and whether it changed."""
        changed = differs(latest, self._start)
        term = latest.new_empty((2, *latest.shape))
        torch.where(changed, latest, self._unchanged, out=term[0])
        term[1] = changed
        return term.to(wide(latest.dtype))

    def with_unchanged(self, total: Tensor, num_micro_batches: Tensor | float) -> Tensor:
        """The sum, with that many more micro-batches that changed nothing."""
        return torch.stack([total[0] + self._unchanged.to(total.dtype) * num_micro_batches, total[1]])

    def is_finite(self, total: Tensor) -> Tensor:
        """Batch norm's variance can overflow where its output does not. A cache may hold infinities, as a mask does."""
        values = torch.where(total[1] > 0, total[0], self._unchanged)
        if self._is_statistic is not True:
            values = torch.where(values.isinf() & ~torch.as_tensor(self._is_statistic, device=values.device), 0, values)
        return torch.linalg.vector_norm(values, torch.inf) < torch.inf

    def value(
        self, total: Tensor, num_micro_batches: Tensor | float, accept: Tensor | bool, out: Tensor | None = None
    ) -> Tensor:
        mean = total[0] / torch.where(self._over_all, num_micro_batches, total[1])
        is_taken = torch.logical_and(total[1], torch.as_tensor(accept))
        return torch.where(is_taken, mean.to(self._start.dtype), self._start, out=out)
