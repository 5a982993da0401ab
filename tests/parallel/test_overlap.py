"""Gradients that are sent while backward still runs."""

import pytest

from harness import TASKS, assert_close, assert_same_bits

OVERLAP = {"recipe": f"{TASKS / 'overlap.py'}:build", "steps": 5, "batch_size": 10, "micro_batch_size": 2, "workers": 0}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("twist", ["none", "weighted", "unused", "reentrant", "views"])
def test_gradients_sent_during_backward_add_up_to_the_same(twist, new_run):
    one, three = (new_run(OVERLAP, str(n), options={"twist": twist}).train(nproc=n) for n in (1, 3))
    assert_close(three, one)
    early = int((three.out.parent / "sent-early-0").read_text())
    assert early >= 5 * 3 if twist == "none" else early > 0


def test_overlap_resumes_to_the_bit_and_survives_a_failure_in_backward(new_run, unbroken):
    run = new_run(OVERLAP, checkpoint={"every": 2})
    run.start(nproc=3, env={"FAIL_IN_BACKWARD": 3}).expect(1, "Rank 1", "broken backward")
    assert_same_bits(run.train(nproc=3), unbroken(OVERLAP, nproc=3))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("twist", "nproc"), [("weighted", 3), ("unused", 3), ("reentrant", 3), ("views", 2)])
def test_the_fixed_tree_is_sent_during_backward_too(twist, nproc, new_run):
    one, more = (new_run(OVERLAP, str(n), bitwise=True, options={"twist": twist}).train(nproc=n) for n in (1, nproc))
    assert_same_bits(more, one)
    assert int((more.out.parent / "sent-early-0").read_text()) > 0
