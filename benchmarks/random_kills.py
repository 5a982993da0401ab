"""Kills a real three-process job at random moments, and checks that it ends with the bits of an unbroken run.

Usage: random_kills.py [KILLS]. It uses the tests' task, and their quick way to start the command.
"""

import collections
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent / "tests")
sys.path.insert(0, os.environ["PYTHONPATH"])

from harness import NOISY, assert_same_bits, make_run, wait_until

# A save at every step and only one kept, so that many kills fall inside a save or a prune.
CONFIG = {**NOISY, "bitwise": True, "steps": 150, "workers": 1, "checkpoint": {"every": 1, "keep": 1}}


def main(kills: int, folder: Path) -> None:
    chance, tally = random.Random(0), collections.Counter()
    reference = make_run(folder, "unbroken", CONFIG).train()
    while tally["kills"] < kills:
        run, saved = make_run(folder, f"run-{tally['runs']}", CONFIG), 0
        while tally["kills"] < kills and not run.events("finish"):
            starts = len(run.events("start"))
            command = run.start(nproc=3)
            if chance.random() < 0.85:  # otherwise while it is still starting or resuming
                command.wait_for(lambda: len(run.events("start")) > starts)  # noqa: B023
                assert run.events("start")[-1]["step"] >= saved, "a finished checkpoint was lost"
            time.sleep(chance.uniform(0, 0.6))
            victims = command.processes()
            if not victims:
                command.expect(0)
                break
            for victim in [chance.choice(victims)] if chance.random() < 0.25 else victims:
                if victim.is_running():
                    victim.kill()
            assert command.status in (0, 1, -9) and "damaged" not in command.output, command.output
            wait_until(lambda: not command.processes())  # noqa: B023
            saved = max([saved, *(event["step"] for event in run.events("save"))])
            tally["kills"] += 1
            tally["inside a save"] += any(path.suffix for path in run.out.glob("checkpoints/*"))
        assert_same_bits(run.train(nproc=3), reference)
        tally["runs"] += 1
        print(dict(tally), flush=True)
    print(f"{tally['kills']} kills, {tally['inside a save']} inside a save; {tally['runs']} runs, all the same.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 200, Path(scratch))
