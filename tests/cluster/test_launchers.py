"""One job, the same bits, under each real launcher."""

import json
import os
import shlex
import shutil
import signal
import sys

import pytest

from harness import ROOT, TASKS, Run, assert_same_bits, free_port, wait_until
from real_cluster import BIN, JOB, needs, two_hosts
from sagemaker_files import flattened, lay_out

pytestmark = pytest.mark.cluster
MPIRUN = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# Prints a process's place in its job, without the time that importing PyTorch takes.
PLACE = [
    sys.executable,
    "-c",
    "import os; from samestep.launch.launchers import find_rank_info; own = find_rank_info();"
    "text = f'place {own.launcher} {own.rank}/{own.size} {own.local_rank}/{own.local_size} {own.address}\\n';"
    "os.write(1, text.encode())",
]


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


@pytest.fixture
def slow(tmp_path):
    """Steps are slow while this file exists."""
    (tmp_path / "slow").touch()
    return tmp_path / "slow"


def train(run):
    return ["train", run.config, "--out", run.out]


def places(command):
    return sorted(
        line.partition("place ")[2].strip() for line in command.expect(0).output.splitlines() if "place " in line
    )


def test_torchrun_with_a_stop_and_a_script_that_resumes(hosts, new_run, unbroken, tmp_path, slow):
    run = new_run(JOB)
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    signals = ["--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", "--shutdown-timeout=120"]
    command = hosts[0].run([*torchrun, *signals, "-m", "samestep", *train(run)], tmp_path, SLOW_WHILE=slow)
    os.kill(command.wait_for(run.saved_steps).pid, signal.SIGUSR1)
    command.expect(1, "Stopped at step")
    assert run.summary()["status"] == "interrupted"

    (tmp_path / "script.py").write_text(
        f"import sys\nsys.path.insert(0, {str(TASKS)!r})\nimport noisy, samestep\n"
        f"samestep.Trainer(noisy.build(), {JOB | {'recipe': None}!r}, out={str(run.out)!r}).fit()\n"
    )
    hosts[0].run([*torchrun, "script.py"], tmp_path).expect(0, "Resuming from step")
    assert_same_bits(run, unbroken(JOB))


def test_ranks_end_when_torchrun_is_killed(hosts, new_run, tmp_path):
    run = new_run(JOB, steps=10**6, workers=1)
    command = hosts[0].run(["torchrun", "--master-addr=127.0.0.1", "-m", "samestep", *train(run)], tmp_path)
    os.kill(command.wait_for(run.saved_steps).pid, signal.SIGKILL)
    wait_until(lambda: not hosts[0].pids(), 5)


def test_a_stop_under_open_mpi_waits_for_the_mirror_and_mpich_resumes(hosts, new_run, unbroken, tmp_path, slow):
    """mpirun kills all ranks as soon as one has ended with status 75."""
    run, mirror = new_run(JOB), Run(tmp_path / "mirror")
    program = [sys.executable, TASKS / "slow_mirror.py", *train(run), f"checkpoint.mirror={mirror.out}"]
    command = hosts[0].run([needs("mpirun.openmpi"), *MPIRUN, "-np", 2, *program], tmp_path, SLOW_WHILE=slow)
    os.kill(command.wait_for(run.saved_steps).pid, signal.SIGUSR1)
    command.expect(75, "2 process(es)", "Stopped at step")
    assert mirror.summary() == run.summary() and mirror.saved_steps()[-1] == run.summary()["step"]
    hosts[0].run([needs("mpiexec.mpich"), "-n", 3, "samestep", *train(run)], tmp_path).expect(0, "3 process(es)")
    assert_same_bits(run, unbroken(JOB))


def test_doctor_under_mpirun(hosts, tmp_path):
    command = hosts[0].run([needs("mpirun.openmpi"), *MPIRUN, "-np", 2, "samestep", "doctor", "--out", "run"], tmp_path)
    command.expect(0, "algo-1", "All 2 process(es) met. Launcher: openmpi", "GB/s", "Its lock keeps out rank 1")


@pytest.mark.slow
def test_a_host_of_an_elastic_job_is_killed_and_returns(hosts, new_run, unbroken, tmp_path, slow):
    """The hosts share no folder."""
    settings = {"steps": 600}
    runs = [new_run(JOB, host.name, **settings) for host in hosts]

    def join(number):
        meeting = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=5,last_call_timeout=2"
        elastic = ["--nnodes=1:2", "--max-restarts=5", "--rdzv-backend=c10d", "--rdzv-endpoint=algo-1:29400", meeting]
        arguments = ["torchrun", *elastic, "--rdzv-id=job", "-m", "samestep", *train(runs[number])]
        return hosts[number].run(arguments, tmp_path, SLOW_WHILE=slow, TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)

    def trains_on(processes):
        starts = runs[0].events("start")
        return (
            starts and starts[-1]["processes"] == processes and max(runs[0].saved_steps() or [0]) > starts[-1]["step"]
        )

    first = join(0)
    join(1)
    first.wait_for(lambda: trains_on(2))
    hosts[1].cut_power()
    first.wait_for(lambda: trains_on(1))
    second = join(1)
    first.wait_for(lambda: trains_on(2))
    slow.unlink()
    first.expect(0), second.expect(0)
    for run in runs:
        assert_same_bits(run, unbroken(JOB, **settings))


def start_toolkit(host, root, names, **env):
    toolkit = needs(str(BIN.parent / "sagemaker/bin/train"))
    platform = {"sagemaker_program": "entry.sh", "sagemaker_submit_directory": str(root / "code")}
    more = {"optimizer.betas": [0.9, 0.999], "log.every": "3 steps"}  # the toolkit splits both in its arguments
    lay_out(root, flattened({**JOB, **more, **platform}), names, host.name, {"train": {}}, "eth0")
    shutil.copytree(ROOT / "examples/sagemaker", root / "code")
    return host.run([toolkit], root, SAGEMAKER_BASE_DIR=root, **env)


def test_two_hosts_under_the_sagemaker_toolkit(hosts, unbroken, tmp_path):
    names = [host.name for host in hosts]
    second = start_toolkit(hosts[1], tmp_path / "algo-2", names)
    second.wait_for(lambda: "entry.sh" in second.output)  # one host starts before the other
    start_toolkit(hosts[0], tmp_path / "algo-1", names).expect(0, "2 process(es)"), second.expect(0)
    assert_same_bits(Run(tmp_path / "algo-1/checkpoints"), unbroken(JOB))
    assert Run(tmp_path / "algo-1/model").summary()["status"] == "finished"
    assert (tmp_path / "algo-1/output/success").exists() and not list((tmp_path / "algo-2/model").iterdir())


def test_a_killed_sagemaker_job_restarts_on_one_host_from_a_partial_upload(hosts, unbroken, tmp_path, slow):
    names, killed = [host.name for host in hosts], Run(tmp_path / "algo-1/checkpoints")
    first, _ = (start_toolkit(host, tmp_path / host.name, names, SLOW_WHILE=slow) for host in hosts)
    first.wait_for(lambda: len(killed.saved_steps()) >= 3)
    for host in hosts:
        host.cut_power()
    uploaded = Run(tmp_path / "restart/checkpoints")
    shutil.copytree(killed.out, uploaded.out, ignore=shutil.ignore_patterns("*.partial", "config.yaml"))
    (uploaded.checkpoints()[-1] / "optimizers.safetensors").unlink()
    step = uploaded.saved_steps()[-2]
    start_toolkit(hosts[0], tmp_path / "restart", names[:1]).expect(0, f"Resuming from step {step}")
    assert_same_bits(uploaded, unbroken(JOB))


def start_sdk(host, root, names, entry, processes=0, **given):
    """As the script does that the SDK's ModelTrainer generates. Its drivers know no other place than /opt/ml."""
    drivers = BIN.parent / "sagemaker-sdk/sagemaker/train/container_drivers"
    if not drivers.is_dir():
        pytest.skip("needs SageMaker's SDK; `make test-cluster` installs it")
    base, data = root / "ml", root / "ml/input/data"
    hyperparameters = {key.replace(".", "__"): value for key, value in flattened({**JOB, **given}).items()}
    run = lay_out(base, hyperparameters, names, host.name, {"code": {}, "sm_drivers": {}}, "eth0")
    shutil.copytree(ROOT / "examples/sagemaker", data / "code", dirs_exist_ok=True)
    shutil.copytree(drivers, data / "sm_drivers", dirs_exist_ok=True)
    (data / "sm_drivers/sourcecode.json").write_text(json.dumps({"entry_script": entry}))
    (data / "sm_drivers/distributed.json").write_text(json.dumps({"process_count_per_node": processes}))
    script = f"""
        mount -t overlay -o lowerdir=/opt:{root} overlay /opt
        mount --bind {base} /opt/ml
        cd /opt/ml/input/data/code
        python ../sm_drivers/scripts/environment.py >/dev/null
        source /opt/ml/input/sm_training.env
        python ../sm_drivers/distributed_drivers/{"torchrun" if processes else "basic_script"}_driver.py
    """
    return host.run(["bash", "-ec", script], root, TRAINING_JOB_NAME="job"), run


def test_the_sagemaker_sdk_s_driver_starts_a_shell_script(hosts, tmp_path):
    command, run = start_sdk(hosts[0], tmp_path, ["algo-1"], "entry.sh", stop_at=2, **{"log.every": "3 steps"})
    command.expect(75, "Stopped at step 2")
    assert "can be resumed" in (run.out.parent / "output/failure").read_text()


def test_two_hosts_under_the_sagemaker_sdk_s_torchrun(hosts, unbroken, tmp_path):
    names = [host.name for host in hosts]
    (first, run), (second, _) = (start_sdk(host, tmp_path / host.name, names, "entry.py", 1) for host in hosts)
    first.expect(0, "2 process(es)"), second.expect(0)
    assert_same_bits(run, unbroken(JOB))
    assert Run(run.out.parent / "model").summary()["status"] == "finished"


SLURM_CONF = """
ClusterName=test
SlurmctldHost=algo-1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
MailProg=/bin/true
NodeName=algo-[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(hosts, tmp_path_factory, tmp_path):
    """A cluster of two nodes. Returns a function that runs a command on the first."""
    folder, node = tmp_path_factory.mktemp("slurm"), hosts[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, but looking for one fails
    (folder / "munge.key").write_bytes(os.urandom(64))

    def on_cluster(*arguments, **env):
        return node.run(arguments, tmp_path, SLURM_CONF=folder / "slurm.conf", **env)

    places = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    on_cluster(needs("munged"), "--foreground", "--force", f"--socket={folder}/munge.socket", *places)
    wait_until((folder / "munge.socket").exists)
    on_cluster(needs("slurmctld"), "-D")
    for host in hosts:
        (folder / f"spool-{host.name}").mkdir()
        host.run([needs("slurmd"), "-D"], tmp_path, SLURM_CONF=folder / "slurm.conf")
    wait_until(lambda: (asked := on_cluster("sinfo", "-h", "-o", "%T")).status == 0 and asked.output.strip() == "idle")
    return on_cluster


def test_two_srun_jobs_at_once_with_and_without_pmi(slurm, new_run, unbroken):
    runs = {mpi: new_run(JOB, mpi) for mpi in ("none", "pmi2")}
    for command in [slurm("srun", "-N2", f"--mpi={mpi}", "samestep", *train(run)) for mpi, run in runs.items()]:
        command.expect(0, "2 process(es)")
    for run in runs.values():
        assert_same_bits(run, unbroken(JOB))


def test_each_way_to_start_a_program_in_slurm_gives_it_its_place(slurm, tmp_path):
    def typed(shell, line):
        (tmp_path / "typed.sh").write_text(f"{line}\nexit\n")
        return slurm("script", "-qec", f"{shell} bash typed.sh", "/dev/null")

    ask, alone = shlex.join(PLACE), ["none 0/1 0/1 127.0.0.1"]
    slurm("sbatch", "--wait", "-n2", "--output=batch.txt", f"--wrap={ask}").expect(0)
    assert (tmp_path / "batch.txt").read_text() == f"place {alone[0]}\n"
    assert places(slurm("salloc", "-n2", "sh", "-c", ask)) == alone
    assert places(typed("srun -n2 --pty", ask)) == alone

    interactive = "salloc -N2 srun --interactive --preserve-env --pty"  # what use_interactive_step runs
    assert places(typed(interactive, ask)) == alone
    assert places(typed(interactive, f"srun {ask}")) == ["slurm 0/2 0/1 algo-1", "slurm 1/2 0/1 algo-1"]

    mpich = slurm("salloc", "-N2", "--ntasks-per-node=2", needs("mpiexec.mpich"), "-n", 4, *PLACE)
    assert places(mpich) == [f"mpich {rank}/4 {rank % 2}/2 algo-1" for rank in range(4)]

    mixed = slurm("srun", "-n1", "--nodelist=algo-2", *PLACE, ":", "-n2", "--nodelist=algo-1", *PLACE)
    assert places(mixed) == ["slurm 0/3 0/1 algo-2", "slurm 1/3 0/2 algo-2", "slurm 2/3 1/2 algo-2"]


def test_the_batch_file_requeues_each_task_of_an_array(slurm, tmp_path):
    (tmp_path / "samestep").write_text("#!/bin/sh\nexit 75\n")  # as if it had saved at its time limit
    (tmp_path / "samestep").chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    slurm("sbatch", "--array=0-2", "-n1", ROOT / "examples/slurm/train.sbatch", PATH=path).expect(0)
    wait_until(lambda: slurm("scontrol", "show", "jobs").expect(0).output.count("Restarts=1") == 3)


@pytest.mark.slow
def test_slurm_requeues_the_job_at_its_time_limit(slurm, new_run, unbroken, slow):
    settings = {"steps": 600}
    run = new_run(JOB, **settings)
    arguments = [
        "-N2",
        "--time=60",
        "--output=job.txt",
        ROOT / "examples/slurm/train.sbatch",
        run.config,
        "--out",
        run.out,
    ]
    job = slurm("sbatch", "--parsable", *arguments, SLOW_WHILE=slow).expect(0).output.split()[-1]
    wait_until(run.saved_steps)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2").expect(0)  # Slurm now sends its warning
    wait_until(lambda: run.events("stop"))
    slow.unlink()
    wait_until(lambda: "PENDING" in slurm("squeue", "-ho", "%T").expect(0).output)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60").expect(0)
    wait_until(lambda: run.events("finish") and (run.out / "summary.json").exists(), 150)
    assert run.events("stop")[0]["reason"] == "SIGUSR1"
    assert_same_bits(run, unbroken(JOB, **settings))
