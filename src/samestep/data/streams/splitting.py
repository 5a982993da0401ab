"""Into how many lanes a stream is split. That is tried once, at a run's first start, and stored."""

import logging
from typing import Any

from samestep.data.indexed import SourceError
from samestep.data.streams.lanes import Lane, has_state
from samestep.errors import InputError
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_MOST_LANES = 64


def choose_lanes(
    dataset: Any, wanted: int | None, num_micro_batches: int, seed: int, stored: dict[str, Any] | None, world: World
) -> dict[str, Any]:
    """A collective. Returns the number of `lanes`, and whether the stream `is_repeatable`."""
    with world.together():
        if stored is not None and wanted not in (None, stored["wanted"]):
            raise InputError(f"this run has split its stream into {stored['lanes']}, and must keep to that.", "lanes")
        refuse_split_by_rank(dataset)
    if stored is not None and world.size == 1:
        return stored
    with world.together():
        first, again = (Lane(dataset, 0, 1, seed).next_chunk(0) for _ in range(2))
        if not first.samples:
            raise InputError("The training set is a stream that gives no sample.")
    is_repeatable = not world.add_counts([first.cursor.checksum != again.cursor.checksum])[0]
    if is_repeatable:
        check_same_everywhere(first.cursor.checksum, "training", world)
    if stored is not None:
        return stored
    lanes = 1
    with world.together():
        if world.is_first:
            lanes = _most_lanes(dataset, wanted or min(num_micro_batches, _MOST_LANES), seed)
            _explain(dataset, lanes, wanted, is_repeatable)
    return {"lanes": world.broadcast(lanes), "wanted": wanted, "is_repeatable": is_repeatable}


def refuse_split_by_rank(dataset: Any) -> None:
    if getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1:
        raise InputError("The stream was split by split_dataset_by_node. samestep splits it itself: remove that call.")


def check_same_everywhere(content: object, label: str, world: World) -> None:
    """A collective."""
    is_same = world.broadcast(content) == content
    with world.together():
        if not is_same:
            raise InputError(
                f"The {label} stream gives other samples on rank {world.rank} than on rank 0. Build it the same on "
                "every process, without asking for the rank: samestep splits it itself."
            )


def _most_lanes(dataset: Any, lanes: int, seed: int) -> int:
    """A stream splits itself if it asks how many workers there are, and then gives the last other samples."""
    shards = getattr(dataset, "num_shards", None)
    lanes = min(lanes, shards) if isinstance(shards, int) else lanes
    while lanes > 1:
        first = Lane(dataset, 0, lanes, seed)
        try:
            own, last = first.next_chunk(0), Lane(dataset, lanes - 1, lanes, seed).next_chunk(0)
        except SourceError:  # WebDataset's way of saying that it has fewer files than workers
            lanes //= 2
            continue
        if not first.splits_itself or own.cursor.checksum == last.cursor.checksum:
            break
        if last.samples:
            return lanes
        lanes //= 2
    return 1


def _explain(dataset: Any, lanes: int, wanted: int | None, is_repeatable: bool) -> None:
    how = f"in {lanes} lanes" if lanes > 1 else "in one lane, by one process"
    resume = (
        "uses its state_dict" if has_state(dataset) else "must read it again from its start, as it has no state_dict"
    )
    level = logging.WARNING if wanted not in (None, lanes) else logging.INFO
    logger.log(level, "The stream is read %s. A resume %s.", how, resume)
    if not is_repeatable:
        logger.warning(
            "The stream gives other samples each time it is read, so no run on it can be repeated, and a resume may "
            "repeat or miss samples. Give its shuffles a seed."
        )
