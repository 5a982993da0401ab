"""One rank of a command: join the job, do its work under the watchdog, and turn the outcome into an exit status."""

import logging
import signal
from collections.abc import Callable

from samestep.errors import FAILED, STOPPED, Stopped, describe, exit_status
from samestep.logs.console import print_error, show_messages
from samestep.parallel.world import World, connect, told_elsewhere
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
        world = connect(rank_info, device)
        with world.watchdog.watching(timeout_seconds):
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
        return exit_status(error)
    finally:
        for number in STOP_SIGNALS:  # the outcome stands; a late signal must not replace the status
            signal.signal(number, signal.SIG_IGN)
