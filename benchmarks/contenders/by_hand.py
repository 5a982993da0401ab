"""samestep's own tuning, applied by hand to another trainer. It reaches into internals, which a user should not."""

import contextlib
import os
from collections.abc import Iterator

import torch

from contenders.works import Work


@contextlib.contextmanager
def tuning(work: Work) -> Iterator[None]:
    from samestep.cpu_kernels.layers import faster_layers
    from samestep.cpu_kernels.linear import outruns_mm
    from samestep.data.cache import SampleCache
    from samestep.launch.resources import tune_allocator

    tune_allocator("cuda" if torch.cuda.is_available() else "cpu", memory_is_short=False)
    SampleCache.current = SampleCache.create(1 << 30, os.urandom(16))
    work.net.to(memory_format=torch.channels_last)
    with contextlib.nullcontext() if torch.cuda.is_available() else faster_layers(work.net, uses_onednn=outruns_mm()):
        yield
