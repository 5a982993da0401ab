"""Inside User-Mode Linux: the commands of a job on two hosts. They are forked, as importing PyTorch is slow there."""

import ctypes
import json
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import samestep.cli.job
import samestep.engine.trainer
import samestep.launch.rank  # noqa: F401
from samestep.cli.main import main

CLONE_NEWUTS, CLONE_NEWNET = 0x04000000, 0x40000000


def start(host, *arguments, rank, size, **env):
    if pid := os.fork():
        return pid
    libc = ctypes.CDLL(None)
    assert libc.setns(os.open(f"/run/netns/{host}", os.O_RDONLY), CLONE_NEWNET) == libc.unshare(CLONE_NEWUTS) == 0
    socket.sethostname(host)
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": 0, "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
    os.environ.update({name: str(value) for name, value in (place | env).items()})
    sys.argv = ["samestep", *arguments, "--out", f"/run/{host}/run"]
    try:
        main()
    except SystemExit as leaving:
        sys.stdout.flush()
        os._exit(leaving.code or 0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def on_both(first, second, *arguments, **env):
    address = f"10.77.0.{first[-1]}"
    return [
        start(host, *arguments, rank=n, size=2, MASTER_ADDR=address, **env) for n, host in enumerate((first, second))
    ]


def wait(pids):
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


statuses, train = {}, ("train", "run.yaml")
statuses["doctor"] = wait(on_both("algo-1", "algo-2", "doctor"))
job = on_both("algo-1", "algo-2", *train, FAULT="loss:5:0:pause", FAULT_ONCE="once")
while not Path("paused").exists():
    assert os.waitpid(-1, os.WNOHANG) == (0, 0), "the job has ended too soon"
    time.sleep(0.2)
statuses["a second job"] = wait([start("algo-2", *train, rank=0, size=1)])
os.kill(job[1], signal.SIGTERM)
Path("paused").unlink()
statuses["stopped"] = wait(job)
statuses["killed"] = wait(on_both("algo-2", "algo-1", *train, FAULT="loss:9:*:SIGKILL"))
statuses["resumed"] = wait(on_both("algo-1", "algo-2", *train))
Path("statuses.json").write_text(json.dumps(statuses))
