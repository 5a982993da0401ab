"""Several hosts, played by processes that are given their places by hand. tests/cluster has the real launchers."""

import os
import shutil

import pytest

from harness import NOISY, Command, Run, assert_same_bits, free_port
from samestep import InputError
from samestep.launch.launchers import find_rank_info
from samestep.launch.slurm import expand_hosts, tasks_per_node

SAVING = {**NOISY, "bitwise": True, "checkpoint": {"every": 2}}


def start_hosts(runs, *arguments, each=({}, {})):
    port = free_port()
    places = [
        {"RANK": n, "WORLD_SIZE": len(runs), "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "MASTER_PORT": port}
        for n in range(len(runs))
    ]
    return [
        run.start(*arguments, env={"GLOO_SOCKET_IFNAME": "lo", **place, **own})
        for run, place, own in zip(runs, places, each, strict=True)
    ]


def test_hosts_agree_on_the_newest_whole_checkpoint_and_pass_it_on(new_run, unbroken):
    runs = [new_run(SAVING, "first"), new_run(SAVING, "second")]
    for command in start_hosts(runs, "--stop-at", 5):
        command.expect(75)
    assert runs[0].saved_steps() == runs[1].saved_steps() == [2, 4, 5]
    os.truncate(runs[0].checkpoints()[-1] / "model.safetensors", 10)
    first, second = start_hosts(runs, "--stop-at", 9)
    first.expect(75, "Resuming from step 5"), second.expect(75)
    shutil.rmtree(runs[0].out)
    first, second = start_hosts(runs)
    first.expect(0, "Resuming from step 9"), second.expect(0)
    for run in runs:
        assert_same_bits(run, unbroken(SAVING))


def test_hosts_that_share_a_folder_write_it_once(new_run, unbroken):
    run = new_run(SAVING)
    for command in start_hosts([run, run]):
        command.expect(0)
    assert_same_bits(run, unbroken(SAVING))


def test_ranks_that_differ_are_refused(new_run):
    runs = [new_run(NOISY, "first"), new_run(NOISY, "second", seed=1, workers=1, threads=2)]
    first, second = start_hosts(runs, each=({}, {"TRAIN_LENGTH": 94}))
    first.expect_error(2, "seed: 1 on rank 1, 0 on rank 0", "training samples: 94 on rank 1, 95 on rank 0")
    assert "workers" not in first.output and "threads" not in first.output and "Error" not in second.expect(2).output


def test_without_our_launcher_the_survivor_names_the_dead_rank(new_run):
    run = new_run(NOISY)
    first, _ = start_hosts([run, run], each=({}, {"FAULT": "loss:3:1:SIGKILL"}))
    first.expect(1, "Rank 1 has died", "last seen")
    assert run.summary()["status"] == "failed"


def test_a_second_set_of_processes_is_not_started(new_run):
    new_run(NOISY).start(nproc=2, env={"RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": 1}).expect_error(
        2, "Leave out --nproc"
    )


def test_slurm_s_lists():
    racks = [f"rack{rack}gpu{gpu}" for rack in (1, 2) for gpu in ("007", "009", "010")]
    assert expand_hosts("rack[1-2]gpu[007,009-010],login") == [*racks, "login"]
    assert expand_hosts("alpha,beta[9-11]") == ["alpha", "beta9", "beta10", "beta11"]
    assert tasks_per_node("2(x3),1") == [2, 2, 2, 1]


def test_places_on_several_nodes():
    step = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": 6, "STEP_NUM_TASKS": 7, "LOCALID": 0, "NODEID": 3}
    slurm = {
        f"SLURM_{k}": str(v) for k, v in {**step, "STEP_TASKS_PER_NODE": "2(x3),1", "STEP_NODELIST": "n[08-11]"}.items()
    }
    member = find_rank_info(slurm)
    assert (member.rank, member.size, member.local_size, member.address) == (6, 7, 1, "n08")
    assert find_rank_info({**slurm, "SLURM_JOB_ID": "8"}).port != member.port
    chosen = find_rank_info({**slurm, "MASTER_ADDR": "fast-n08", "MASTER_PORT": "1234"})
    assert (chosen.address, chosen.port) == ("fast-n08", 1234)
    pod = find_rank_info({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "pod-0", "MASTER_PORT": "23456"})
    assert (pod.local_rank, pod.local_size) == (0, 1)
    mpi = {
        f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": "2", "SIZE": "4", "LOCAL_RANK": "0", "LOCAL_SIZE": "2"}.items()
    }
    with pytest.raises(InputError, match="-x MASTER_ADDR"):
        find_rank_info(mpi)


def test_doctor(tmp_path):
    command = Command(["doctor", "--nproc", 2, "--out", "not/yet"], tmp_path)
    command.expect(0, "All 2 process(es) met", "GB/s", "writable, and shared", "No problem")
    (tmp_path / "file").touch()
    Command(["doctor", "--out", "file/run"], tmp_path).expect(1, "rank 0 cannot write")
    assert {path.suffix or path.name for path in tmp_path.iterdir()} == {".txt", "file"}


class TestMirror:
    def test_it_holds_the_run_and_restores_a_lost_folder(self, new_run, unbroken, tmp_path):
        run = new_run(SAVING, checkpoint={"every": 2, "keep": 2, "mirror": "mirror"}).train("--stop-at", 7, status=75)
        mirror = Run(tmp_path / "mirror")
        shutil.rmtree(run.out)
        run.start(nproc=2).expect(0, "Restored the run from its mirror", "Resuming from step 7")
        assert_same_bits(run, unbroken(SAVING))
        assert_same_bits(mirror, unbroken(SAVING))
        assert (len(mirror.saved_steps()), mirror.saved_steps()[-1], mirror.summary()) == (2, 12, run.summary())

    def test_its_failure_does_not_stop_training(self, new_run, tmp_path):
        (tmp_path / "file").touch()
        run = new_run(SAVING, checkpoint={"every": 2, "mirror": "file/mirror"})
        assert run.start().expect(0).output.count("The mirror is behind") == 1
        assert run.events("mirror_failure")
