"""Whether the processes still hold the same weights. Faulty hardware shows here, as does a task's mistake."""

import hashlib
import logging
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep.errors import RunError, abridge
from samestep.parallel.parallelism import Parallelism
from samestep.parallel.shards import is_sharded, local_part
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_WHOLE = -1


def say_if_sharded(parallelism: Parallelism) -> None:
    if parallelism.num_shards == parallelism.world.size > 1:
        logger.info("Under sharding: full, the parameters have no replicas, so a save compares only the buffers.")


def check_replicas(task: nn.Module, parallelism: Parallelism, step: int) -> None:
    """A collective. It raises on all processes if any parameter or persistent buffer differs between its replicas."""
    world, num_shards = parallelism.world, parallelism.num_shards
    if world.size == 1:
        return
    tensors = _weights(task, with_shards=num_shards < world.size)
    keys = [(name, world.rank % num_shards if is_sharded(tensor) else _WHOLE) for name, tensor in tensors.items()]
    own = dict(zip(keys, hash_tensors(list(map(local_part, tensors.values()))), strict=True))
    # Two digests a process are enough to tell that all is well.
    digests = {
        shard: _digest([item for item in own.items() if item[0][1] == shard])
        for shard in {_WHOLE, *(s for _, s in keys)}
    }
    seen = world.fold(set(digests.items()), operator.or_)
    if len(seen) == len(dict(seen)):
        return
    hashes = world.gather(own)
    found = {
        key: {rank: each.get(key) for rank, each in enumerate(hashes) if key[1] in (_WHOLE, rank % num_shards)}
        for key in dict.fromkeys(key for each in hashes for key in each)
    }
    found = {key: by_rank for key, by_rank in found.items() if len(set(by_rank.values())) > 1}
    names, first = list(dict.fromkeys(name for name, _ in found)), next(iter(found.values()))
    usual, count = Counter(first.values()).most_common(1)[0]
    sound, odd = ([rank for rank in first if (first[rank] == usual) == wanted] for wanted in (True, False))
    if 2 * count > len(first):
        who = f"on rank{'s' * (len(odd) > 1)} {abridge(odd, 8)} from the other ranks'"
    else:
        who = f"between rank {sound[0]} and rank {odd[0]}"
    extent = _extent(local_part(tensors.get(names[0])), sound[0], odd[0], world)
    others = f" So do {abridge(names[1:], 3)}." if names[1:] else ""
    with world.together():
        raise RunError(
            f"By step {step} the replicas have drifted apart: '{names[0]}' differs {who}{extent}.{others}\n"
            "This state was not saved, and the same command goes on from the last checkpoint. Either a device or its "
            "memory is faulty, or the task changes weights on each process by itself, which `samestep verify` shows. "
            "If hosts merely round differently, set the same `threads` on all, or checkpoint.compare_replicas=false."
        )


def _digest(hashes: list[Any]) -> bytes:
    return hashlib.blake2b(repr(sorted(hashes)).encode(), digest_size=16).digest()


def _weights(task: nn.Module, *, with_shards: bool) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {name: p for name, p in task.named_parameters() if with_shards or not is_sharded(p)}
    for path, module in task.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                tensors[f"{path}.{name}".lstrip(".")] = buffer
    return tensors


def hash_tensors(tensors: Sequence[Tensor]) -> list[bytes]:
    """Each is boiled down on its own device, at the speed of its memory, and only the rest reaches the host."""
    sums = [_checksums(_bytes_of(tensor)) for tensor in tensors]
    return [
        hashlib.blake2b(own.cpu().numpy().tobytes() + str(tensor.shape).encode(), digest_size=16).digest()
        for own, tensor in zip(sums, tensors, strict=True)
    ]


def _bytes_of(tensor: Tensor) -> Tensor:
    """In row order, and aligned for words of eight."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return torch.cat([_bytes_of(sparse.indices()), _bytes_of(sparse.values())])
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):  # such as a quantised weight
        return torch.cat([_bytes_of(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]])
    tensor = tensor.int_repr() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return flat.clone() if flat.storage_offset() % 8 else flat


def _checksums(content: Tensor) -> Tensor:
    """The words as a square, summed along its rows and along its columns. A change to any three words shows in those,
    and so do words that have changed places. The side is odd, or a change of every sign could cancel out."""
    side = (math.isqrt(len(content) // 8) - 1) | 1
    if side < 3:
        return content
    square, rest = content.split([8 * side**2, len(content) - 8 * side**2])
    words = square.view(torch.int64).view(side, side)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), rest])


def _extent(tensor: Tensor | None, usual_rank: int, odd_rank: int, world: World) -> str:
    """A collective. One value that differs points to the hardware, and many to the code."""
    own = (tensor.shape, tensor.dtype) if tensor is not None and tensor.layout == torch.strided else None
    if len(set(world.gather(own))) > 1 or tensor is None or own is None or not tensor.is_floating_point():
        return ""
    mine = tensor.detach().contiguous()
    world.broadcast_tensors([usual := mine.clone()], usual_rank)
    differs = (_bytes_of(mine) != _bytes_of(usual)).view(mine.numel(), -1).any(1).view(mine.shape)
    largest = float(torch.where(differs, (mine.float() - usual.float()).abs(), 0).max())
    return world.broadcast(f", in {int(differs.sum()):,} of {mine.numel():,} values, by up to {largest:.2g}", odd_rank)
