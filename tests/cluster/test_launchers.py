"""One job, the same bits, under each real launcher."""

import os
import shutil
import signal

import pytest

from harness import ROOT, TASKS, Run, assert_same_bits, free_port, wait_until
from real_cluster import BIN, JOB, needs, two_hosts
from sagemaker_files import flattened, lay_out

pytestmark = pytest.mark.cluster
MPIRUN = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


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


def test_mpirun(hosts, new_run, unbroken, tmp_path):
    run = new_run(JOB)
    hosts[0].run([needs("mpirun"), *MPIRUN, "-np", 3, "samestep", *train(run)], tmp_path).expect(0, "3 process(es)")
    assert_same_bits(run, unbroken(JOB))


def test_doctor_under_mpirun(hosts, tmp_path):
    command = hosts[0].run([needs("mpirun"), *MPIRUN, "-np", 2, "samestep", "doctor", "--out", "run"], tmp_path)
    command.expect(0, "algo-1", "All 2 process(es) met. Launcher: openmpi", "GB/s")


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


SLURM_CONF = """
ClusterName=test
SlurmctldHost=algo-1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
MailProg=/bin/true
NodeName=algo-1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(hosts, tmp_path_factory, tmp_path):
    """A cluster of one node. Returns a function that runs a command on it."""
    folder, node = tmp_path_factory.mktemp("slurm"), hosts[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # none is used, but looking for one fails
    (folder / "spool").mkdir()
    (folder / "munge.key").write_bytes(os.urandom(64))

    def on_cluster(*arguments, **env):
        return node.run(arguments, tmp_path, SLURM_CONF=folder / "slurm.conf", **env)

    places = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    on_cluster(needs("munged"), "--foreground", "--force", f"--socket={folder}/munge.socket", *places)
    wait_until((folder / "munge.socket").exists)
    for daemon in ("slurmctld", "slurmd"):
        on_cluster(needs(daemon), "-D")
    wait_until(lambda: (asked := on_cluster("sinfo", "-h", "-o", "%T")).status == 0 and asked.output.strip() == "idle")
    return on_cluster


def test_two_srun_jobs_at_once_with_and_without_pmi(slurm, new_run, unbroken):
    runs = {mpi: new_run(JOB, mpi) for mpi in ("none", "pmi2")}
    for command in [slurm("srun", "-n2", f"--mpi={mpi}", "samestep", *train(run)) for mpi, run in runs.items()]:
        command.expect(0, "2 process(es)")
    for run in runs.values():
        assert_same_bits(run, unbroken(JOB))


def test_a_shell_in_an_allocation_is_no_rank(slurm, tmp_path):
    ask = "python -c 'from samestep.launch.launchers import find_rank_info; print(find_rank_info().launcher)'"
    slurm("sbatch", "--wait", "-n2", "--output=batch.txt", f"--wrap={ask}").expect(0)
    assert (tmp_path / "batch.txt").read_text() == "none\n"
    assert "none" in slurm("salloc", "-n2", "sh", "-c", ask).expect(0).output.split()
    on_terminal = slurm("script", "-qec", f"srun -n2 --pty {ask}", "/dev/null")
    assert "none" in on_terminal.expect(0).output


def test_slurm_requeues_the_job_at_its_time_limit(slurm, new_run, unbroken, slow):
    settings = {"steps": 600}
    run = new_run(JOB, **settings)
    arguments = [
        "-n2",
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
