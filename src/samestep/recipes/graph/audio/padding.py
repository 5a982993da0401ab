"""Batches of clips that differ in length. Time is the last axis, and `lengths` may be left out if all are whole."""

import math

import torch
from torch import Tensor

from samestep.recipes.graph.lengths import remembered

NO_CODE = -1
"""Stands in a tensor of codes for padding, and for a round of the music quantiser that was discarded."""


def unpadded(batch: Tensor, lengths: Tensor | None) -> Tensor:
    """Clips × time: true where there is no padding."""
    if lengths is None:
        return batch.new_ones(len(batch), batch.shape[-1], dtype=torch.bool)
    return torch.arange(batch.shape[-1], device=batch.device) < lengths[:, None]


def real_places(batch: Tensor, lengths: Tensor | None, stride: int = 1) -> Tensor:
    """Where `unpadded(...)[:, ::stride]` is true, when flattened. A mask as an index would wait for the device."""
    real, longest = unpadded(batch, lengths)[:, ::stride], batch.shape[-1]
    on_host = [longest] * len(batch) if lengths is None else remembered(lengths) or lengths.tolist()
    count = sum(math.ceil(min(max(length, 0), longest) / stride) for length in on_host)
    return (~real).flatten().byte().argsort(stable=True)[:count]


def clip_mean(values: Tensor, real: Tensor) -> Tensor:
    """The mean over the clips of each one's mean over its real frames, for values of ... × clips × time.

    Micro-batches count by their clips, so this makes a step's loss the same however the batch is sorted and cut.
    """
    return (torch.where(real, values.float(), 0).sum(-1) / real.sum(-1).clamp(min=1)).mean(-1)
