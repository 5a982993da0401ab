"""What a run on GPUs could set to be faster. The defaults are those that give the same experiment on any machine."""

import logging

import torch
from torch import nn

from samestep.config.schema import LARGEST_DEFAULT_MICRO_BATCH, Config
from samestep.parallel.world import World

logger = logging.getLogger(__name__)

_FEWEST_WEIGHTS = 1_000_000  # below that, a GPU waits for the host whatever is set


def advise(task: nn.Module, config: Config, world: World) -> None:
    if world.device.type != "cuda":
        return
    advice, sizes, visible = [], config.micro_batch_sizes, torch.cuda.device_count()
    if (used := world.rank_info.local_size) < visible:
        how = f"--nproc {visible}" if world.size == 1 or world.rank_info.supervised else "one process for each GPU"
        advice.append(f"{how}: this host has {visible} GPUs, and {visible - used} are idle")
    if len(sizes) > world.size and sizes[0] <= LARGEST_DEFAULT_MICRO_BATCH:
        each = -(-len(sizes) // world.size)
        advice.append(f"micro_batch_size=auto, or a larger one: each GPU makes {each} small passes in a step")
    if sum(p.numel() for p in task.parameters() if p.dtype == torch.float32) >= _FEWEST_WEIGHTS:
        if config.precision == "fp32" and not config.tf32:
            advice.append("precision=bf16 or auto, or else tf32=true: float32 products leave the tensor cores idle")
        is_undecided = config.cudnn_benchmark is None and not config.bitwise and not torch.backends.cudnn.benchmark
        if is_undecided and any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in task.modules()):
            advice.append("cudnn_benchmark=true, if the inputs keep their size")
    if advice:
        logger.info("This run may leave speed unused. To gain it, use:%s", "".join(f"\n  {line}" for line in advice))
