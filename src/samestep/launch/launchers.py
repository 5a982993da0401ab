"""Finding out, from the environment, which launcher started this process and where the others are."""

import os
import re
import zlib
from collections.abc import Mapping

from samestep.errors import InputError
from samestep.processes import LOOPBACK, RankInfo

Environment = Mapping[str, str]

# Below the range from which Linux hands out ports, and clear of PyTorch's usual 29400 and 29500.
_FIRST_PORT, _PORTS = 17000, 12000


def _number(environment: Environment, name: str, default: int | None = None) -> int:
    text = environment.get(name, "")
    if text.isdecimal():
        return int(text)
    if text or default is None:
        raise InputError(f"The launcher's variable {name} should be a number, but it is '{text}'.")
    return default


def _port(environment: Environment, job_number: int) -> int:
    """Every rank works out the same one, and jobs with nearby numbers get different ones."""
    return _number(environment, "MASTER_PORT", _FIRST_PORT + job_number % _PORTS)


class Torchrun:
    """torchrun, and any launcher that sets the same variables."""

    @staticmethod
    def started(environment: Environment) -> bool:
        return "RANK" in environment and "WORLD_SIZE" in environment

    @staticmethod
    def rank_info(environment: Environment) -> RankInfo:
        rank, size = _number(environment, "RANK"), _number(environment, "WORLD_SIZE")
        address = environment.get("MASTER_ADDR", LOOPBACK)
        on_one_host = address in (LOOPBACK, "localhost", "::1")
        local_rank = _number(environment, "LOCAL_RANK", rank if on_one_host else 0)
        return RankInfo(
            rank=rank,
            size=size,
            local_rank=local_rank,
            local_size=_number(environment, "LOCAL_WORLD_SIZE", size if on_one_host else local_rank + 1),
            address=address,
            port=_number(environment, "MASTER_PORT", None if size > 1 else 0),
            hosts_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            launcher="torchrun",
            launcher_pid=os.getppid() if "TORCHELASTIC_RUN_ID" in environment else None,
        )


class OpenMpi:
    @staticmethod
    def started(environment: Environment) -> bool:
        return "OMPI_COMM_WORLD_RANK" in environment

    @staticmethod
    def rank_info(environment: Environment) -> RankInfo:
        rank, size, local_rank, local_size = (
            _number(environment, f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        )
        # MPI does not say where rank 0 is, and mpirun's own host need not be the one.
        address = environment.get("MASTER_ADDR") or (LOOPBACK if local_size == size else None)
        if address is None and "SLURM_JOB_NODELIST" in environment:
            address = first_host(environment["SLURM_JOB_NODELIST"])
        if address is None:
            raise InputError("On several hosts, Open MPI needs to be told rank 0's: mpirun -x MASTER_ADDR=HOST ...")
        job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
        port = _port(environment, zlib.crc32(job.encode()))
        return RankInfo(rank, size, local_rank, local_size, address, port, job_id=job, launcher="openmpi")


class Slurm:
    """`srun`, whose own variables are the same with and without PMI."""

    _FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, and the shell of salloc

    @classmethod
    def started(cls, environment: Environment) -> bool:
        step = environment.get("SLURM_STEP_ID", "")
        is_shell = "SLURM_PTY_PORT" in environment or not step.isdecimal() or int(step) >= cls._FIRST_SPECIAL_STEP
        return "SLURM_PROCID" in environment and "SLURM_STEP_NUM_TASKS" in environment and not is_shell

    @staticmethod
    def rank_info(environment: Environment) -> RankInfo:
        job, step, rank, size, local_rank, node = (
            _number(environment, f"SLURM_{name}")
            for name in ("JOB_ID", "STEP_ID", "PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID")
        )
        local_size = tasks_per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", str(size)))[node]
        address = LOOPBACK if local_size == size else first_host(environment["SLURM_STEP_NODELIST"])
        address, port = environment.get("MASTER_ADDR") or address, _port(environment, 37 * job + step)
        return RankInfo(rank, size, local_rank, local_size, address, port, job_id=f"{job}.{step}", launcher="slurm")


def first_host(node_list: str) -> str:
    """Of a list such as `rack[1-2]gpu[007,009-012],login`."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]


def tasks_per_node(text: str) -> list[int]:
    """From a list such as `2(x3),1`."""
    return [int(tasks) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(nodes or 1))]


def find_rank_info(environment: Environment = os.environ) -> RankInfo:
    """The innermost launcher counts: srun may start torchrun or mpirun, whose children see the variables of both."""
    for launcher in (Torchrun, OpenMpi, Slurm):
        if launcher.started(environment):
            return launcher.rank_info(environment)
    return RankInfo()
