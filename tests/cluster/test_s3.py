"""Remote storage against a real S3 server, SeaweedFS, on the loopback of a network namespace."""

import json
import os
import sys

import pytest

from harness import TASKS, Run, assert_same_bits, wait_until
from real_cluster import BIN, JOB, needs, two_hosts
from tasks import sampled, sharded

pytestmark = pytest.mark.cluster
SHORT = {**JOB, "steps": 40, "eval": {"every": 10, "monitor": "loss"}, "checkpoint": {"every": 4, "keep": 2}}
# SeaweedFS names Unix sockets after its ports, so servers that run at once need their own even in other namespaces.
FIRST_PORT = 7000 + 10 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
PORTS = [f"-{part}.port={FIRST_PORT + number}" for number, part in enumerate(("s3", "master", "volume", "filer"))]
# The client's own retries would hide a short outage from ours.
CLIENT = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{FIRST_PORT}", "AWS_MAX_ATTEMPTS": 1}
# A server that has just started may answer with an internal error, which is no fault of the test's own calls.
PATIENT_CLIENT = CLIENT | {"AWS_MAX_ATTEMPTS": 5}


class Server:
    def __init__(self, host, folder):
        self.host, self.folder = host, folder
        (folder / "store").mkdir()
        (folder / "staging").mkdir()
        user = {
            "name": "test",
            "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        places = ["-ip=127.0.0.1", "-dir=store", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", *PORTS]
        sizes = ["-master.volumeSizeLimitMB=16", "-volume.max=50", "-master.electionTimeout=1s"]
        self.process = self.host.run(
            [needs(str(BIN.parent / "seaweedfs/bin/weed")), "server", *places, *sizes], self.folder
        )
        wait_until(lambda: self.call("s3.exists('runs') or s3.mkdir('runs'); s3.pipe('runs/up', b'1')").status == 0)

    def call(self, code):
        return self.host.run(
            [sys.executable, "-c", f"import s3fs; s3 = s3fs.S3FileSystem(); {code}"], self.folder, **PATIENT_CLIENT
        )

    def train(self, run, *arguments, out="s3://runs/one", **env):
        command = ["samestep", "train", run.config, "--out", out, *arguments]
        return self.host.run(command, self.folder, TMPDIR=self.folder / "staging", **CLIENT, **env)

    def download(self, name):
        self.call(f"s3.get('runs/one', {name!r}, recursive=True)").expect(0)
        return Run(self.folder / name)


@pytest.fixture
def server(tmp_path):
    with two_hosts(tmp_path) as hosts:
        made = Server(hosts[0], tmp_path)
        made.start()
        yield made


def test_the_server_is_killed_during_a_save_and_comes_back(server, new_run, unbroken, tmp_path):
    run = new_run(SHORT)
    command = server.train(run, "--nproc", 2, FAULT="loss:11:0:pause", FAULT_ONCE=tmp_path / "once")
    command.wait_for((tmp_path / "paused").exists)
    server.train(run).expect_error(2, "is in use by another job")
    for process in server.process.processes():
        process.suspend()  # so that the save is under way when it dies
    (tmp_path / "paused").unlink()
    command.wait_for(lambda: list(tmp_path.glob("staging/*/checkpoints/step-00000012")))
    server.process.kill()
    command.wait_for(lambda: "Trying again" in command.output)
    server.start()
    command.expect(0)
    stored = server.download("stored")
    assert_same_bits(stored, unbroken(SHORT))
    assert (stored.saved_steps(), stored.summary()["status"]) == ([36, 40], "finished")
    server.train(run).expect(0, "already finished")


def test_a_killed_job_resumes_past_an_unfinished_upload_and_a_damaged_one(server, new_run, unbroken):
    run = new_run(SHORT)
    server.train(run, AWS_SECRET_ACCESS_KEY="mistyped").expect_error(2, "s3://runs/one", "credentials")
    server.train(run, "--stop-at", 14).expect(75)
    server.call(
        "s3.pipe('runs/one/checkpoints/step-00000014/ema.safetensors', b'cut');"
        "s3.pipe('runs/one/checkpoints/step-00000016/model.safetensors', b'no manifest');"
        "s3.pipe('runs/one/.lock', b'a dead job')"
    ).expect(0)
    server.train(run, "--nproc", 2).expect(
        0, "damaged checkpoint s3://runs/one/checkpoints/step-00000014", "from step 12"
    )
    assert_same_bits(server.download("stored"), unbroken(SHORT))


@pytest.mark.slow
def test_an_outage_of_the_mirror_does_not_stop_training(server, new_run, unbroken, tmp_path):
    run = new_run(SHORT)
    pause = {"FAULT": "loss:9:0:pause", "FAULT_ONCE": tmp_path / "once"}
    command = server.train(run, "checkpoint.mirror=s3://runs/one", "--stop-at", 30, out=run.out, **pause)
    command.wait_for((tmp_path / "paused").exists)
    server.process.kill()
    (tmp_path / "paused").unlink()
    command.expect(75, "The mirror is behind")
    server.start()
    server.train(run, "checkpoint.mirror=s3://runs/one", out=run.out).expect(0)
    assert_same_bits(server.download("stored"), unbroken(SHORT))


def test_shards_on_s3_give_the_bits_of_local_ones_through_an_outage_and_a_resume(server, new_run, unbroken, tmp_path):
    (files := tmp_path / "files").mkdir()
    sharded.write_all(files)
    server.call("s3.put('files', 'runs/data', recursive=True)").expect(0)
    config = {**sampled.SETTINGS, "recipe": f"{TASKS / 'on_s3.py'}:build", "shuffle": {"block": 4, "window": 2}}
    run, cache = new_run(config, options={"files": "s3://runs/data"}), {"XDG_CACHE_HOME": tmp_path / "cache"}
    (tmp_path / "pause").touch()
    command = server.train(run, "--stop-at", 9, "workers=1", out=run.out, **cache)
    command.wait_for((tmp_path / "paused").exists)
    server.process.kill()
    (tmp_path / "paused").unlink()
    command.wait_for(lambda: "Trying again" in command.output)
    server.start()
    command.expect(75)
    server.train(run, "--nproc", 2, out=run.out, XDG_CACHE_HOME=tmp_path / "another cache").expect(0)
    local = unbroken(config, env=cache, options={"files": str(files)})
    assert run.metrics() == local.metrics() and run.weights()["weight"].equal(local.weights()["weight"])

    server.call("s3.copy('runs/data/2.parquet', 'runs/data/3.parquet')").expect(0)
    server.train(run, "steps=20", out=run.out, **cache).expect_error(2, "3.parquet: 48 samples")
    server.train(run, "options.files=s3://runs/none", out=run.out, **cache).expect_error(2, "No shard matches")
