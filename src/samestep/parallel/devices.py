"""Which device a process uses."""

import os
import socket

import torch

from samestep.errors import InputError
from samestep.processes import RankInfo

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_FIX = "Start one process for each GPU, or set device=cpu."


def choose_device(rank_info: RankInfo, wanted: str) -> torch.device:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if visible == 0:
        raise InputError(f"device: cuda, but PyTorch sees no GPU. Check the driver and {_VISIBLE}.")
    # A launcher, or a wrapper script, can give each rank a GPU of its own, which is then its only one.
    may_be_bound = visible == 1 and not rank_info.supervised
    if rank_info.local_size > visible and not may_be_bound:
        raise InputError(f"{rank_info.local_size} processes on this host, but it has {visible} GPU(s). {_FIX}")
    chosen_by_script = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = torch.device("cuda", chosen_by_script or rank_info.local_rank % visible)
    torch.cuda.set_device(device)
    torch.cuda.init()
    return device


def place_of(device: torch.device) -> str:
    """Equal for two processes only if they use the same GPU."""
    identity = torch.cuda.get_device_properties(device).uuid
    return f"{socket.gethostname()}/{os.environ.get(_VISIBLE)}/{device.index}/{identity}"


def check_one_rank_for_each_gpu(places: list[str]) -> None:
    first_at: dict[str, int] = {}
    for rank, place in enumerate(places):
        if (other := first_at.setdefault(place, rank)) != rank:
            raise InputError(f"Ranks {other} and {rank} would use the same GPU. {_FIX}")


def nccl_advice(error: str, rank_info: RankInfo) -> str:
    if "NCCL" in error and rank_info.launcher == "slurm" and rank_info.local_size > torch.cuda.device_count():
        return "\nNCCL often fails where each task sees only its own GPU. Use --gpus-per-node, or add --gpu-bind=none."
    return ""
