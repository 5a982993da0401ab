"""Records go round between the hosts. Their tensors on a GPU go from device to device, so that no host waits."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from samestep.data.batches import map_tensors, on_cpu
from samestep.parallel.world import World

_ALIGNMENT = 16  # bytes, for a view of any type


def _is_sent_apart(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.layout == torch.strided


def _tensors_in(records: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(records, found.append)
    return found


def with_stand_ins(own: Any, world: World) -> Any:
    """Fit to send. A meta tensor that knows its rank stands for each on the device."""

    def replace(tensor: Tensor) -> Tensor:
        if not _is_sent_apart(tensor):
            return on_cpu(tensor)
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        vars(stand_in)["rank"] = world.rank
        return stand_in

    return map_tensors(own, replace)


def filled_in(records: Any, own: Any, world: World) -> Any:
    """A collective. `records` are those of all processes, among which this one's have kept their order."""
    if world.is_cpu or not (stand_ins := [tensor for tensor in _tensors_in(records) if tensor.is_meta]):
        return records
    *starts, size = accumulate((-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in stand_ins), initial=0)
    flat = torch.zeros(size, dtype=torch.uint8, device=world.device)
    views = {
        tensor: flat[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(stand_ins, starts, strict=True)
    }
    targets = [view for tensor, view in views.items() if vars(tensor)["rank"] == world.rank]
    for view, tensor in zip(targets, filter(_is_sent_apart, _tensors_in(own)), strict=True):
        view.copy_(tensor)
    if world.size > 1:
        world.all_reduce(flat.view(torch.int32))  # each word comes from one process, so the sum is exact
    return map_tensors(records, lambda t: views[t] if t.is_meta else t.to(world.device, non_blocking=True))
