"""Finding out, from the environment, which launcher started this process and where the others are.

A process that is one of several joins its job, or is refused. Where it may be meant to run alone, it says so.
"""

import contextlib
import dataclasses
import os
import shlex
import sys
import zlib

import psutil

from samestep.errors import InputError
from samestep.launch import slurm
from samestep.launch.sagemaker import SageMaker
from samestep.launch.variables import Environment, number, port_for
from samestep.processes import LOOPBACK, RankInfo

# Of launchers that we cannot join: variables that count a job's processes or hosts, and ones that number them from 0.
_COUNTS = (
    *("WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE", "PALS_LOCAL_SIZE", "FLUX_JOB_SIZE"),
    *("MP_PROCS", "HOROVOD_SIZE", "AWS_BATCH_JOB_NUM_NODES", "SKYPILOT_NUM_NODES", "LOCAL_WORLD_SIZE"),
    "_CONDOR_NPROCS",
)
_NUMBERS = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PET_NODE_RANK"),
    *("SLURM_PROCID", "PBS_VNODENUM"),
)
_NUMBERS_WITHOUT_A_COUNT = ("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "JOB_COMPLETION_INDEX")
_ALONE = "If each process is meant to train by itself, set RANK=0 WORLD_SIZE=1."


def _torchrun(environment: Environment) -> RankInfo | None:
    """torchrun, and any launcher that sets the same variables."""
    if "RANK" not in environment or "WORLD_SIZE" not in environment:
        return None
    rank, size = number(environment, "RANK"), number(environment, "WORLD_SIZE")
    if rank >= size:
        raise InputError(f"RANK is {rank}, but WORLD_SIZE is {size}. Ranks count from 0.")
    is_agent = "TORCHELASTIC_RUN_ID" in environment
    if not is_agent and size > 1:
        # enroot's hook, or a wrapper script, has only passed on what the real launcher knows better.
        for find in (_open_mpi, _hydra, slurm.rank_info):
            with contextlib.suppress(InputError):
                if (outer := find(environment)) is not None and (outer.rank, outer.size) == (rank, size):
                    return outer
        if "LOCAL_RANK" not in environment and 0 < _kubeflow_pods(environment) < size:
            raise _needs_torchrun(f"Kubeflow has started one process in this pod, but WORLD_SIZE is {size}")
    address = environment.get("MASTER_ADDR", LOOPBACK)
    on_one_host = address in (LOOPBACK, "localhost", "::1")
    local_rank = number(environment, "LOCAL_RANK", rank if on_one_host else 0)
    return RankInfo(
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=number(environment, "LOCAL_WORLD_SIZE", size if on_one_host else local_rank + 1),
        address=address,
        port=number(environment, "MASTER_PORT", None if size > 1 else 0),
        hosts_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        launcher="torchrun",
        launcher_pid=os.getppid() if is_agent else None,
    )


def _open_mpi(environment: Environment) -> RankInfo | None:
    if "OMPI_COMM_WORLD_RANK" not in environment:
        return None
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    return _mpi_rank(environment, "openmpi", names, job, "mpirun -x MASTER_ADDR=HOST")


def _hydra(environment: Environment) -> RankInfo | None:
    """The mpiexec of MPICH, Intel MPI and MVAPICH. It names no job, but one proxy starts all of a host's ranks."""
    if "PMI_RANK" not in environment or "MPI_LOCALNRANKS" not in environment:
        return None
    job = ".".join(environment[name] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID") if name in environment)
    if environment["MPI_LOCALNRANKS"] == environment.get("PMI_SIZE"):
        with contextlib.suppress(psutil.Error):
            job = next((str(up.pid) for up in psutil.Process().parents() if "pmi_proxy" in up.name()), job)
    names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    return _mpi_rank(environment, "mpich", names, job, "mpiexec -genv MASTER_ADDR HOST")


def _mpi_rank(environment: Environment, launcher: str, names: list[str], job: str, command: str) -> RankInfo:
    rank, size, local_rank, local_size = (number(environment, name) for name in names)
    # MPI does not say where rank 0 is, and mpirun's own host need not be the one.
    address = environment.get("MASTER_ADDR") or (LOOPBACK if local_size == size else None)
    if address is None and "SLURM_JOB_NODELIST" in environment:
        address = slurm.expand_hosts(environment["SLURM_JOB_NODELIST"])[0]
    if address is None and (platform := SageMaker.detect(environment)) is not None:
        address = platform.hosts()[0][0]
    if address is None:
        raise InputError(f"On several hosts, MPI needs to be told rank 0's: {command} ...")
    port = port_for(environment, zlib.crc32(job.encode()))
    return RankInfo(rank, size, local_rank, local_size, address, port, job_id=job, launcher=launcher)


def _kubeflow_pods(environment: Environment) -> int:
    """The most, if the job is elastic and says `1:4`."""
    most = environment.get("PET_NNODES", "").rpartition(":")[2]
    return int(most) if most.isdecimal() else 0


def _own_command() -> str:
    program = sys.argv[0].removesuffix("/__main__.py").rpartition("/")[2]
    return shlex.join([*(("-m", "samestep") if program == "samestep" else sys.argv[:1]), *sys.argv[1:]])


def _needs_torchrun(situation: str) -> InputError:
    return InputError(f"{situation}. Its PET_ variables are for torchrun. Run: torchrun {_own_command()}")


def _signs_of_others(environment: Environment) -> list[str]:
    def above(least: int, names: tuple[str, ...]) -> list[str]:
        given = ((name, environment.get(name, "")) for name in names)
        return [f"{name}={value}" for name, value in given if value.isdecimal() and int(value) > least]

    return above(1, _COUNTS) + above(0, _NUMBERS)


def _doubt_about_being_alone(environment: Environment) -> str:
    tasks = slurm.step_size(environment)
    signs = [f"Slurm's step has {tasks} tasks"] * (tasks > 1) + _signs_of_others(environment)
    signs += ["Open MPI has started others"] * (environment.get("OMPI_COMM_WORLD_SIZE", "1") != "1")
    if signs:
        return f"This process joins no others, although {signs[0]}. For one job, let that launcher start it directly."
    numbered = [name for name in _NUMBERS_WITHOUT_A_COUNT if name in environment]
    if numbered and not tasks and "OMPI_COMM_WORLD_SIZE" not in environment:
        return f"{numbered[0]} is set by a launcher that samestep cannot join, so this process joins no others."
    return ""


def find_rank_info(environment: Environment = os.environ) -> RankInfo:
    """The innermost launcher counts: srun may start torchrun or mpirun, whose children see the variables of both."""
    launchers = (_torchrun, _open_mpi, _hydra, slurm.rank_info)
    found = next((rank_info for find in launchers if (rank_info := find(environment)) is not None), None)
    # One `srun` task on each node may have started a launcher that we do not know.
    if found is None or (found.launcher == "slurm" and _counts_more(environment, found.size)):
        if (pods := _kubeflow_pods(environment)) > 1:
            raise _needs_torchrun(f"This is one of {pods} Kubeflow pods, and each would train alone")
        if not slurm.is_typed_in_a_shell(environment) and (signs := _signs_of_others(environment)):
            raise InputError(
                f"This process is one of several ({signs[0]}), from a launcher that samestep cannot join. "
                "Have it start this once on each host:\n  torchrun --nnodes=HOSTS --nproc-per-node=N "
                f"--rdzv-backend=c10d --rdzv-endpoint=FIRST_HOST:29400 {_own_command()}\n"
                f"Or give each process RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT. {_ALONE}"
            )
    found = found or RankInfo()
    return found if found.size > 1 else dataclasses.replace(found, warning=_doubt_about_being_alone(environment))


def _counts_more(environment: Environment, size: int) -> bool:
    return any(environment.get(name, "").isdecimal() and int(environment[name]) > size for name in _COUNTS)


def first_of_host(rank_info: RankInfo, processes: int) -> RankInfo:
    """The first of the processes that we start, where the launcher has started one on each host, or there is none."""
    if rank_info.size == 1:
        return RankInfo(size=processes, local_size=processes, launcher="local", warning=rank_info.warning)
    return dataclasses.replace(
        rank_info,
        rank=rank_info.rank * processes,
        size=rank_info.size * processes,
        local_size=processes,
        launcher=f"{rank_info.launcher} with --nproc",
    )
