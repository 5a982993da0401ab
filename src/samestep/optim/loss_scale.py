"""Dynamic loss scaling for fp16, kept on the device so that it needs no synchronisation."""

import torch
from torch import Tensor

_INITIAL = 65536.0
_LARGEST = 2.0**24
_GROWTH_INTERVAL = 2000


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(_INITIAL, device=device)
        self._good_updates = torch.tensor(0, device=device)

    def adapt(self, updated: Tensor, overflowed: Tensor) -> Tensor:
        """Returns whether this was a back-off. At a scale of 1, an overflow is no longer the scale's doing."""
        backs_off = overflowed & (self.value > 1)
        good_updates = self._good_updates + updated
        grows = good_updates >= _GROWTH_INTERVAL
        self.value = torch.where(backs_off, self.value / 2, torch.where(grows, self.value * 2, self.value))
        self.value.clamp_(max=_LARGEST)
        self._good_updates = good_updates * ~(grows | overflowed)
        return backs_off

    def state_dict(self) -> dict[str, Tensor]:
        return {"value": self.value, "good_updates": self._good_updates}

    def load_state_dict(self, stored: dict[str, Tensor]) -> None:
        self.value = stored["value"].to(self.value.device)
        self._good_updates = stored["good_updates"].to(self.value.device)
