"""A data set's own counters, totalled over all processes and kept in the checkpoint."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.recipes.graph.parts import Part


class Counters(Part):
    """Logs the mean so far of each number, and how many different values each text has had."""

    def __init__(self) -> None:
        super().__init__()
        self._totals: dict[str, Tensor] = {}
        """For each number, its sum and its count."""
        self._seen: dict[str, Tensor] = {}
        """For each text, the sorted hashes of its values."""

    def forward(self, samples: Sequence[Mapping[str, Any]]) -> None:
        for name in dict.fromkeys(name for sample in samples for name in sample):
            values = [sample[name] for sample in samples if name in sample]
            if isinstance(values[0], str):
                self._record("gather", {name: [_hash(value) for value in values]})  # a list stays on the host
            else:
                self.add_sums(**{name: torch.tensor([sum(map(float, values)), len(values)], dtype=torch.float64)})

    def before_step(self) -> None:
        if self.step == self._first_step:  # `init_from` may have brought another run's
            self._totals, self._seen = {}, {}

    def after_update(self, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        for name, added in sums.items():
            earlier = self._totals[name].to(added.device) if name in self._totals else 0
            self._totals[name] = total = added + earlier
            self.log_value(name, total[0] / total[1].clamp(min=1))
        for name, values in gather.items():
            hashes = torch.tensor(values)
            seen = self._seen.get(name, hashes[:1])
            is_new = seen[torch.searchsorted(seen, hashes).clamp(max=len(seen) - 1)] != hashes
            self._seen[name] = torch.cat([seen, hashes[is_new]]).unique() if is_new.any() else seen
            self.log_value(name, len(self._seen[name]))

    def _after_update_if(self, applied: Tensor, sums: dict[str, Tensor], gather: dict[str, Any]) -> None:
        """The texts are counted on the host, and so here also for a skipped update."""
        self.after_update({name: added.where(applied, 0) for name, added in sums.items()}, gather)

    def get_extra_state(self) -> dict[str, dict[str, Tensor]]:
        return {"totals": dict(sorted(self._totals.items())), "seen": dict(sorted(self._seen.items()))}

    def set_extra_state(self, state: dict[str, dict[str, Tensor]]) -> None:
        self._totals, self._seen = dict(state["totals"]), {name: value.cpu() for name, value in state["seen"].items()}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), signed=True)
