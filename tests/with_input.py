"""The command, with some text as its standard input."""

import os
import sys
from pathlib import Path

from harness import Command
from samestep.cli.main import main


def typed_into(arguments, typed, folder, env=None):
    (Path(folder) / "typed.txt").write_text(typed)
    return Command(arguments, folder, env, script=__file__)


if __name__ == "__main__":
    os.dup2(os.open("typed.txt", os.O_RDONLY), 0)
    sys.stdin = os.fdopen(0, closefd=False)
    main()
