"""Reading each launcher's variables. A process that is one of several is never rank 0 of 1 in silence."""

import os

import pytest

from harness import NOISY, TASKS, Command, assert_same_bits, free_port
from samestep import InputError
from samestep.launch.launchers import find_rank_info

BITWISE = {**NOISY, "bitwise": True}


def variables(text):
    return dict(word.split("=") for word in text.split())


def srun(rank, tasks_per_node="2(x2)", size=4, **more):
    own = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": rank, "LOCALID": rank % 2, "NODEID": rank // 2}
    step = {"STEP_NUM_TASKS": size, "STEP_TASKS_PER_NODE": tasks_per_node, "STEP_NODELIST": "n[1-2]"}
    return {f"SLURM_{name}": str(value) for name, value in (own | step | more).items()}


def place(environment):
    found = find_rank_info(environment)
    return found.rank, found.size, found.local_rank, found.local_size, found.address


@pytest.mark.parametrize("rank", [0, 3])
def test_srun_from_an_interactive_shell_is_a_job(rank):
    assert place(srun(rank, PTY_PORT=43869, TASK_PID=os.getpid())) == (rank, 4, rank % 2, 2, "n1")


def test_mpich_inside_slurm_is_not_taken_for_its_proxy():
    mpich = variables("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 SLURM_JOB_NODELIST=n[1-2]")
    assert place(srun(1, "1(x2)", 2, NODEID=1) | mpich) == (3, 4, 1, 2, "n1")


def test_a_heterogeneous_step_whose_rank_0_is_on_the_later_node():
    groups = {"HET_SIZE": 2, "JOB_NODELIST_HET_GROUP_0": "n2", "JOB_NODELIST_HET_GROUP_1": "n1"}
    first = srun(0, "3,1", **groups) | {"SLURMD_NODENAME": "n2"}
    last = srun(3, "3,1", NODEID=1, LOCALID=2, **groups) | {"SLURMD_NODENAME": "n1"}
    assert (place(first), place(last)) == ((0, 4, 0, 1, "n2"), (3, 4, 2, 3, "n2"))


@pytest.mark.parametrize("rank", range(4))
def test_enroot_s_hook_leaves_the_local_size_to_slurm(rank):
    hook = variables(f"RANK={rank} WORLD_SIZE=4 LOCAL_RANK={rank % 2} MASTER_ADDR=n1 MASTER_PORT=29500")
    assert place(srun(rank) | hook) == (rank, 4, rank % 2, 2, "n1")
    assert find_rank_info(srun(rank) | hook).launcher == "slurm"  # which may have bound one GPU to the task


def test_sagemaker_s_mpirun_does_not_say_where_rank_0_is(tmp_path):
    mpi = {f"OMPI_COMM_WORLD_{k}": v for k, v in variables("RANK=1 SIZE=2 LOCAL_RANK=0 LOCAL_SIZE=1").items()}
    platform = {"SM_HOSTS": '["algo-1","algo-2"]', "SM_CURRENT_HOST": "algo-2", "SAGEMAKER_BASE_DIR": str(tmp_path)}
    assert place(mpi | platform) == (1, 2, 0, 1, "algo-1")


@pytest.mark.parametrize(
    "given",
    [
        "PET_NNODES=2 PET_NODE_RANK=0 PET_NPROC_PER_NODE=1",
        "PET_NNODES=1:4",
        "PET_NNODES=2 RANK=0 WORLD_SIZE=16 MASTER_ADDR=pod-0 MASTER_PORT=23456",
        "PMI_RANK=0 PMI_SIZE=4",
        "PALS_RANKID=3",
        "JSM_NAMESPACE_SIZE=6 JSM_NAMESPACE_RANK=0",
        "FLUX_JOB_SIZE=2",
        "WORLD_SIZE=2 NODE_RANK=0",
        "RANK=1",
        "SLURM_PROCID=1 SLURM_NTASKS=2",
        "_CONDOR_NPROCS=2 _CONDOR_PROCNO=0",
    ],
)
def test_a_launcher_that_cannot_be_joined_is_refused_with_the_command_that_would_work(given):
    with pytest.raises(InputError, match="torchrun "):
        find_rank_info(variables(given))
    if "PET_" not in given:
        assert find_rank_info(variables(f"{given} RANK=0 WORLD_SIZE=1")).size == 1


def test_a_doubt_is_a_warning_and_an_ordinary_shell_gets_none():
    for doubtful in ({"PMIX_RANK": "0"}, {"JOB_COMPLETION_INDEX": "0"}, srun(1) | variables("RANK=0 WORLD_SIZE=1")):
        assert "joins no others" in find_rank_info(doubtful).warning
    for alone in (
        {},
        variables("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0"),
        variables("WORLD_SIZE=1 LOCAL_RANK=0"),
    ):
        assert find_rank_info(alone).size == 1 and not find_rank_info(alone).warning


def test_one_task_on_each_node_may_start_that_node_s_processes(new_run, unbroken):
    run, meeting = (
        new_run(BITWISE),
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"},
    )
    first, second = (run.start(nproc=2, env=srun(n, "1(x2)", 2, NODEID=n, LOCALID=0) | meeting) for n in range(2))
    first.expect(0, "4 process(es)"), second.expect(0)
    assert_same_bits(run, unbroken(BITWISE))


def test_a_script_that_has_made_its_own_process_group_trains_as_one_job(new_run, unbroken, tmp_path):
    run = new_run(BITWISE)
    (tmp_path / "script.py").write_text(
        f"import sys\nsys.path.insert(0, {str(TASKS)!r})\nimport noisy, samestep, torch\n"
        f"meeting, rank = 'file://{tmp_path}/meeting', int(sys.argv[1])\n"
        "torch.distributed.init_process_group('gloo', meeting, world_size=2, rank=rank)\n"
        f"samestep.Trainer(noisy.build(), {BITWISE | {'recipe': None}!r}, out={str(run.out)!r}).fit()\n"
    )
    first, second = (Command([n], tmp_path, {"GLOO_SOCKET_IFNAME": "lo"}, tmp_path / "script.py") for n in range(2))
    first.expect(0, "2 process(es)"), second.expect(0)
    assert len(run.events("start")) == 1
