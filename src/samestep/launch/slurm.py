"""`srun`, whose own variables are the same with and without PMI."""

import itertools
import os
import re

import psutil

from samestep.errors import InputError
from samestep.launch.variables import Environment, number, port_for
from samestep.processes import LOOPBACK, RankInfo

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script, and the shell of salloc


def step_size(environment: Environment) -> int:
    """The tasks of the step that this process is in, or 0."""
    step = environment.get("SLURM_STEP_ID", "")
    is_step = "SLURM_PROCID" in environment and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return number(environment, "SLURM_STEP_NUM_TASKS", 0) if is_step else 0


def is_typed_in_a_shell(environment: Environment) -> bool:
    """Whether the step's task is the shell of `srun --pty`. SLURM_PTY_PORT alone does not say so: every later step
    inherits it."""
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    task = number(environment, "SLURM_TASK_PID", 0)
    try:
        return task != os.getpid() and psutil.Process(task).terminal() is not None
    except psutil.Error:  # out of sight, as from a container
        return os.isatty(0)


def rank_info(environment: Environment) -> RankInfo | None:
    if not (size := step_size(environment)) or is_typed_in_a_shell(environment):
        return None
    job, step, rank, local_rank, node = (
        number(environment, f"SLURM_{name}") for name in ("JOB_ID", "STEP_ID", "PROCID", "LOCALID", "NODEID")
    )
    hosts = expand_hosts(environment.get("SLURM_STEP_NODELIST", ""))
    counts = tasks_per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", str(size)))
    # In a heterogeneous step the two lists are sorted by name, but the nodes' numbers and the ranks are not.
    if (name := environment.get("SLURMD_NODENAME")) in hosts and len(hosts) == len(counts):
        node = hosts.index(name)
    address = environment.get("MASTER_ADDR") or (LOOPBACK if counts[node] == size else _first_host(environment, hosts))
    port = port_for(environment, 37 * job + step)
    return RankInfo(rank, size, local_rank, counts[node], address, port, job_id=f"{job}.{step}", launcher="slurm")


def _first_host(environment: Environment, hosts: list[str]) -> str:
    """Rank 0's. In a heterogeneous job, it is in the first component that takes part in the step."""
    candidates = hosts
    if components := number(environment, "SLURM_HET_SIZE", 0):
        # An srun that makes its own allocation gives only the older names.
        names = (f"SLURM_JOB_NODELIST_{word}_GROUP_{n}" for word in ("HET", "PACK") for n in range(components))
        lists = (environment.get(name, "") for name in names)
        candidates = [host for text in lists for host in expand_hosts(text) if host in hosts]
    if not candidates or environment.get("SLURM_DISTRIBUTION") == "arbitrary":
        raise InputError("Slurm does not say where this step's task 0 is. Name its node: MASTER_ADDR=HOST srun ...")
    return candidates[0]


def expand_hosts(node_list: str) -> list[str]:
    """From a list such as `rack[1-2]gpu[007,009-012],login`."""

    def choices(part: str) -> list[str]:
        if not part.startswith("["):
            return [part]
        spans = re.findall(r"(\d+)(?:-(\d+))?", part)
        return [str(n).zfill(len(low)) for low, high in spans for n in range(int(low), int(high or low) + 1)]

    patterns = (re.split(r"(\[[^]]*\])", each) for each in re.findall(r"(?:[^,[]|\[[^]]*\])+", node_list))
    return ["".join(parts) for pattern in patterns for parts in itertools.product(*map(choices, pattern))]


def tasks_per_node(text: str) -> list[int]:
    """From a list such as `2(x3),1`."""
    return [int(tasks) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(nodes or 1))]
