"""One rank of a command: join the job, do its work under the watchdog, and turn the outcome into an exit status."""

import contextlib
import logging
import signal
from collections.abc import Callable

from samestep.errors import FAILED, STOPPED, RunError, Stopped, describe, exit_status
from samestep.fileio.streams import guarded_output
from samestep.launch.causes import naming_causes
from samestep.launch.limits import check_room
from samestep.logs.console import print_error, show_messages
from samestep.parallel.world import World, connect, raised_everywhere, told_elsewhere
from samestep.processes import STOP_SIGNALS, RankInfo


def run_rank(
    work: Callable[[World], int],
    rank_info: RankInfo,
    device: str,
    timeout_seconds: float,
    explain: Callable[[Exception], str] = describe,
) -> int:
    """`explain` is called on every rank that fails; one of them prints its text."""
    logging.getLogger("samestep").handlers.clear()  # the launcher's, if this process was forked from it
    show_messages(rank_info.rank == 0)
    try:
        with guarded_output():
            return _run(work, rank_info, device, timeout_seconds, explain)
    finally:
        for number in STOP_SIGNALS:  # the outcome stands; a late signal must not replace the status
            signal.signal(number, signal.SIG_IGN)


def _run(
    work: Callable[[World], int],
    rank_info: RankInfo,
    device: str,
    timeout_seconds: float,
    explain: Callable[[Exception], str],
) -> int:
    world = None
    try:
        with naming_causes():
            check_room(0, rank_info.size)
            world = connect(rank_info, device)
            with world.keeping_step(), world.watchdog.watching(timeout_seconds):
                return work(world)
    except Stopped:
        return STOPPED
    except SystemExit as leaving:
        print_error(
            f"The task's code ended rank {rank_info.rank} with sys.exit({leaving.code!r}) before the run's end."
        )
        return FAILED
    except Exception as error:
        text = explain(error)
        if not told_elsewhere(error):
            print_error(text)
        if world is not None and world.size > 1 and raised_everywhere(error) and not rank_info.supervised:
            with world.watchdog.watching(timeout_seconds), contextlib.suppress(RunError):
                world.barrier()  # mpirun kills the rank that tells the cause as soon as another has ended
        return exit_status(error)
