"""A tensor that no one process holds whole."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class SpreadTensor:
    """Stands for it in a state dict. Fetching is a collective: all processes must do it, once, in the same order."""

    shape: torch.Size
    dtype: torch.dtype
    _fetch: Callable[[], Tensor]
    own_rows: Tensor | None = None
    """Where each process of a group holds some rows, in the order of their ranks."""
    was_fetched: bool = False

    def cpu(self) -> Tensor:
        self.was_fetched = True
        return self._fetch().cpu()
