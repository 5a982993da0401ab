"""Hosts as network namespaces joined by veth, and real programs run on them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import EXECUTE, NOISY, Command

BIN = Path(sys.executable).parent
JOB = {**NOISY, "bitwise": True, "steps": 150, "eval": {"every": 50, "monitor": "loss"}, "checkpoint": {"every": 2}}
ENVIRONMENT = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def needs(program):
    if (found := shutil.which(program)) is None:
        pytest.skip(f"needs {program}; `make test-cluster` installs it")
    return found


def execute(arguments, folder, **env):
    return Command(arguments, folder, {**ENVIRONMENT, **env}, EXECUTE)


@dataclass
class Host:
    name: str
    namespace: str
    hosts_file: Path

    def run(self, arguments, folder, **env):
        become = f'mount --bind {self.hosts_file} /etc/hosts && hostname {self.name} && exec "$@"'
        return execute(
            ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c", become, "sh", *arguments],
            folder,
            **env,
        )

    def pids(self):
        return [int(pid) for pid in subprocess.check_output(["ip", "netns", "pids", self.namespace]).split()]

    def cut_power(self):
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def two_hosts(folder):
    needs("ip")
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    (folder / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 algo-1\n10.77.0.2 algo-2\n")
    hosts = [Host(f"algo-{n}", f"samestep-{uuid.uuid4().hex[:8]}", folder / "hosts") for n in (1, 2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            ip(f"netns add {host.namespace}")
            stack.callback(ip, f"netns delete {host.namespace}")
            stack.callback(host.cut_power)
        ip(f"link add eth0 netns {hosts[0].namespace} type veth peer name eth0 netns {hosts[1].namespace}")
        for number, host in enumerate(hosts, 1):
            for words in (f"address add 10.77.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {host.namespace} {words}")
        yield hosts
