"""`samestep ARGUMENTS` as in a tight container, or with an output that is of no use. The environment says which."""

import ctypes
import fcntl
import os
import resource
import runpy
import subprocess
import sys

CLONE_NEWNS = 0x20000


def small_shared_memory(size):
    """Needs root. Only this process and its children see the mount."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm"], check=True)


def few_processes(limit):
    """Needs root, to whom the limit does not apply. So we become a user with no other process, but for files."""
    resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    os.setresuid(user := 10**6 + os.getpid(), user, 0)
    ctypes.CDLL(None).setfsuid(0)


def spoil_output(how):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    if how == "broken":
        os.close(reader)
    else:
        os.write(writer, bytes(4096))
    os.set_blocking(writer, how != "non-blocking")
    for descriptor in (1, 2):
        if how == "closed":
            os.close(descriptor)
        else:
            os.dup2(os.open("/dev/full", os.O_WRONLY) if how == "full" else writer, descriptor)
    sys.stdout, sys.stderr = (None, None) if how == "closed" else (sys.__stdout__, sys.__stderr__)


if "OPEN_FILES" in os.environ:
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(os.environ["OPEN_FILES"]),) * 2)
if "SHARED_MEMORY" in os.environ:
    small_shared_memory(os.environ["SHARED_MEMORY"])
if "PROCESSES" in os.environ:
    few_processes(int(os.environ["PROCESSES"]))
if "OUTPUT" in os.environ:
    spoil_output(os.environ["OUTPUT"])
runpy.run_module("samestep", run_name="__main__")
