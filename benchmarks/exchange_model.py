"""What the exchange would cost on many GPUs: a model on paper, from the collectives that the engine really makes.

The engine's own Exchange runs as rank 0 of a pretended job, with collectives that only count.
"""

from collections import Counter
from types import SimpleNamespace

import torch
from measuring import print_table
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import resnet18

from samestep.parallel.exchange import Exchange
from samestep.parallel.tree import Shares
from samestep.recipes.climate.network import DeepCam

# Assumed, for each GPU: NVLink inside a host of eight, and one 400 Gbit/s port between hosts.
NETWORKS = {8: (200e9, 3e-6), 64: (40e9, 10e-6), 1024: (40e9, 10e-6)}
SECONDS_FOR_EACH_MESSAGE = 2e-6


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def one_step(like: list[torch.Tensor], ranks: int, bitwise: bool) -> tuple[Counter, Counter, int]:
    """Calls and bytes by kind of collective, and this rank's own kernels, with one micro-batch for each rank."""
    calls, sizes = Counter(), Counter()

    def note(kind: str, tensor: torch.Tensor, result: object = None) -> object:
        calls[kind] += 1
        sizes[kind] += tensor.nbytes
        return result

    world = SimpleNamespace(
        size=ranks,
        device=torch.device("meta"),
        is_cpu=False,
        all_reduce_later=lambda tensor: note("all-reduce", tensor, lambda: None),
        all_to_all_later=lambda rows, tensor, rows_from: note("all-to-all", tensor, lambda: None),
        all_gather_later=lambda rows, own: note("all-gather", rows, lambda: None),
        add_counts=lambda counts: counts,
    )
    exchange = Exchange(world, like, Shares(ranks, ranks), bitwise, 10, len(like))
    with Kernels() as kernels:
        exchange.sum([like], [0] * 10)
    return calls, sizes, kernels.count


def seconds(calls: Counter, sizes: Counter, ranks: int) -> float:
    """Each pass moves (n - 1)/n of the bytes. A reduction or gather takes log n hops; an all-to-all, n - 1 messages."""
    bandwidth, latency = NETWORKS[ranks]
    hops = (ranks - 1).bit_length() * latency
    waits = {"all-reduce": 2 * hops, "all-gather": hops, "all-to-all": latency + (ranks - 1) * SECONDS_FOR_EACH_MESSAGE}
    moved = (sizes.total() + sizes["all-reduce"]) * (ranks - 1) / ranks
    return moved / bandwidth + sum(count * waits[kind] for kind, count in calls.items())


if __name__ == "__main__":
    rows = []
    for name, make in (("ResNet-18", resnet18), ("DeepCAM", DeepCam)):
        with torch.device("meta"):
            like = [parameter.detach() for parameter in make().parameters()]
        for mode in ("default", "bitwise"):
            steps = {ranks: one_step(like, ranks, mode == "bitwise") for ranks in NETWORKS}
            calls, sizes, _ = steps[8]
            made = ", ".join(f"{count} {kind} ({sizes[kind] / 1e6:.0f} MB)" for kind, count in calls.items())
            kernels = ", ".join(str(count) for _, _, count in steps.values())
            rows.append([name, mode, made, kernels, *(f"{seconds(*steps[n][:2], n) * 1e3:.1f}" for n in NETWORKS)])
    print_table(["Network", "Mode", "Collectives a step", "Own kernels", *(f"ms on {n:,}" for n in NETWORKS)], rows)
