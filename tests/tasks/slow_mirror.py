"""`samestep ARGUMENTS`, where the last upload takes longer than mpirun waits before it kills the ranks."""

import runpy
import time

from samestep.checkpoint.remote import RemoteFolder

send = RemoteFolder.send


def send_slowly(*arguments, is_last, **more):
    time.sleep(6 * is_last)
    send(*arguments, is_last=is_last, **more)


RemoteFolder.send = send_slowly
runpy.run_module("samestep", run_name="__main__")
