"""Standard output and error that are of no use never hang or end a run."""

import pytest

from harness import NOISY, TASKS, Command, assert_same_bits

BITWISE = {**NOISY, "bitwise": True}
TALKATIVE = f"""
import sys
sys.path.insert(0, {str(TASKS)!r})
import noisy

class Talkative(noisy.Noisy):
    def loss(self, batch):
        print("é" * 3000)
        print("a line", file=sys.stderr, flush=True)
        return super().loss(batch)

def build():
    job = noisy.build()
    job.task.__class__ = Talkative
    return job
"""


def start(run, output, *arguments, **env):
    arguments = ["train", run.config, *arguments, "--out", run.out]
    return Command(arguments, run.out.parent, {"OUTPUT": output, **env}, TASKS / "confined.py")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("output", "nproc"), [("blocked", 2), ("non-blocking", 1), ("broken", 1), ("closed", 1), ("closed", 2), ("full", 1)]
)
def test_training_goes_on_to_its_end_even_if_the_task_prints(output, nproc, new_run, unbroken, tmp_path):
    (tmp_path / "talkative.py").write_text(TALKATIVE)
    run = new_run(BITWISE, recipe="talkative.py:build")
    assert start(run, output, "--nproc", nproc).expect(0).output == ""
    assert_same_bits(run, unbroken(BITWISE))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_failure_still_ends_the_job_when_it_cannot_be_printed(fault, new_run):
    run = new_run(NOISY, timeout=3 if fault == "hang" else 60)
    start(run, "blocked", FAULT=f"loss:2:0:{fault}").expect(1)
    assert run.summary()["status"] == "failed"
