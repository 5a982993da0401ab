"""`train --smoke` finds in seconds what a long run would meet late, and keeps nothing."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samestep
from harness import TASKS, Command
from samestep.engine.smoke import choose_steps

TROUBLED = {"recipe": f"{TASKS / 'troubled.py'}:build", "steps": 100_000, "batch_size": 12, "micro_batch_size": 4}
TROUBLED |= {"workers": 0, "eval": {"every": 1000}}


def test_it_passes_tells_of_the_parameters_and_keeps_nothing(new_run, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    run = new_run(TROUBLED, bitwise=True)
    command = run.start("--smoke", nproc=2, env={"TMPDIR": scratch, "TROUBLE": "few"}).expect(0, "has passed", "50,002")
    assert (
        "Trainable parameters: 102 (net, head)" in command.output
        and "Frozen parameters: 20 (teacher)" in command.output
    )
    assert "got no gradient: 5 (net.unused)" in command.output and "`summarize` fails" in command.output
    assert re.search(r"Time +\d:\d\d:\d\d \(.* for 100,000 steps, .* for 10[01] evaluation", command.output)
    assert not run.out.exists() and not list(scratch.glob("samestep-*"))


@pytest.mark.parametrize(
    ("trouble", "text"),
    [
        ("evaluate", "a fault in evaluate"),
        ("late", "a fault in the late phase"),
        ("nan", "Every update of phase 'late' was skipped"),
        ("resume", "a fault in the resume"),
        ("state", "After the resume, phase 'early' has the loss"),
    ],
)
def test_it_catches(trouble, text, new_run, tmp_path):
    command = Command(["train", new_run(TROUBLED).config, "--smoke"], tmp_path, {"TROUBLE": trouble})
    assert command.status in (1, 2) and text in command.output and "has passed" not in command.output, command.output


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9), st.integers(0, 90)), min_size=1), st.integers(1, 80))
def test_every_phase_that_the_run_updates_is_updated(timings, total):
    module = nn.Identity()
    phases = [samestep.Phase("p", module, abs, after=a, every=every, before=a + more) for a, every, more in timings]
    steps = choose_steps(phases, total)
    assert steps == sorted(set(steps)) and steps[0] == 0 and steps[-1] < total
    for phase in phases:
        updates = [step for step in range(phase.after, min(phase.before + 1, total)) if step % phase.every == 0]
        assert set(updates[:3]) <= set(steps)
