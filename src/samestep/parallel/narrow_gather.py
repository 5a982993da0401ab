"""Gathering a unit's matrices in bfloat16, which halves the traffic. Autocast would round them in the same way.

The task still finds float32 weights. Norms, biases and embeddings, which autocast leaves alone, travel as they are.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from samestep.parallel.group import ShardingGroup

_ROUNDED_BY_AUTOCAST = (nn.Linear, nn.modules.conv._ConvNd)


def rounded_weights(root: nn.Module) -> set[int]:
    """By their ids. A weight that is tied to an embedding is none."""
    rounded, others = set[int](), set[int]()
    for module in root.modules():
        is_layer = isinstance(module, _ROUNDED_BY_AUTOCAST) or type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        for name, parameter in module.named_parameters(recurse=False):
            (rounded if is_layer and name == "weight" else others).add(id(parameter))
    return rounded - others


class NarrowGather:
    def __init__(self, unit: Any, rounded: set[int], group: ShardingGroup) -> None:
        """`unit` has been sharded."""
        self._group, self._lengths, self._dtypes = group, list[int](), list[torch.dtype]()
        try:
            in_order = [each.sharded_param for each in unit._get_fsdp_state()._fsdp_param_group.fsdp_params]
        except (AttributeError, AssertionError):  # it has no parameters, or this PyTorch keeps their order elsewhere
            return
        for is_rounded, run in groupby(in_order, lambda parameter: id(parameter) in rounded):
            self._lengths.append(sum(len(group.rows(len(p), 0)) * p.shape[1:].numel() for p in run))
            self._dtypes.append(torch.bfloat16 if is_rounded else torch.float32)

    def __call__(self, gathered: Tensor, own: Tensor) -> None:
        world, size = self._group.world, self._group.size
        if own.dtype != torch.float32 or sum(self._lengths) != len(own) or torch.bfloat16 not in self._dtypes:
            world.all_gather(gathered, own, self._group.within)
            return
        widths = [-(-length * dtype.itemsize // 4) for length, dtype in zip(self._lengths, self._dtypes, strict=True)]
        sent, received = own.new_empty(sum(widths)), own.new_empty(size, sum(widths))
        for place, values in zip(self._places(sent, widths), own.split(self._lengths), strict=True):
            place.copy_(values)
        world.all_gather(received, sent, self._group.within)
        targets = gathered.view(size, -1).split(self._lengths, 1)
        for target, values in zip(targets, self._places(received, widths), strict=True):
            target.copy_(values)

    def _places(self, packed: Tensor, widths: list[int]) -> list[Tensor]:
        pieces = zip(packed.split(widths, -1), self._dtypes, self._lengths, strict=True)
        return [piece.view(dtype)[..., :length] for piece, dtype, length in pieces]
