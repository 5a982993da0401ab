"""Train one piece of work with one trainer, for `speed.py`: contend.py WORK CONTENDER OUT"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from contenders import by_hand, works

MODULES = {
    "plain": "plain_loop",
    "Lightning": "with_lightning",
    "Accelerate": "with_accelerate",
    "samestep": "with_samestep",
}


def contend(work_name: str, contender: str, out: Path, after_step: Callable[[], None], **settings: object) -> None:
    """A contender is a trainer's name, perhaps followed by ", tuned"."""
    name, _, form = contender.partition(", ")
    module, tuned = importlib.import_module(f"contenders.{MODULES[name]}"), form == "tuned"
    work = works.make(work_name, tuned)
    with by_hand.tuning(work) if tuned else contextlib.nullcontext():
        module.train(work, out, tuned, after_step, **settings)


if __name__ == "__main__":
    contend(sys.argv[1], sys.argv[2], Path(sys.argv[3]), lambda: None)
