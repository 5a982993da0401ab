"""Sending gradients while the backward pass is still computing the rest."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from torch import nn

from samestep.parallel.exchange import Exchange, Terms


@contextlib.contextmanager
def sending_early(
    exchange: Exchange, parameters: list[nn.Parameter], take: Callable[[list[int]], list[Terms]]
) -> Iterator[None]:
    """Around a process's last backward pass. `take` gives its parts of the sums for the parameters at some positions.

    Buckets go strictly in order. One with an unused parameter never fills, and waits for the end with all later ones.
    """
    buckets = exchange.early_buckets
    awaited = [set(positions) for positions in buckets]
    sent = 0

    def arrive(number: int, position: int, parameter: nn.Parameter) -> None:
        nonlocal sent
        awaited[number].discard(position)
        while sent < len(buckets) and not awaited[sent]:
            exchange.send_early(take(buckets[sent]))
            sent += 1

    hooks = [
        parameters[position].register_post_accumulate_grad_hook(functools.partial(arrive, number, position))
        for number, positions in enumerate(buckets)
        for position in positions
        if parameters[position].requires_grad
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
