"""`Job(test=)`, and the table that `samestep eval` writes for any task."""

import csv
import json

import pytest

from harness import NOISY, TASKS, Command, assert_same_bits, make_run

RECIPE = f"""
import dataclasses, sys
sys.path.insert(0, {str(TASKS)!r})
import noisy

def build():
    job = noisy.build()
    return dataclasses.replace(job, test=job.val)
"""


def with_test_set(folder, name, **more):
    """The highest loss counts as the best, so the best weights are not the last."""
    (folder / "tested.py").write_text(RECIPE)
    return make_run(folder, name, NOISY, recipe="tested.py:build", eval=NOISY["eval"] | {"mode": "max"}, **more)


def assert_scored_with_the_best_weights(run):
    (line,), step = run.metrics("test"), run.summary()["best"]["step"]
    (best,) = (line for line in run.metrics("val") if line["step"] == step)
    assert line["weights_step"] == step < line["step"] and run.summary()["test"]["loss"] == line["loss"] == best["loss"]


def test_it_is_scored_once_with_the_best_weights_and_changes_nothing(tmp_path):
    whole, extended = (
        with_test_set(tmp_path, name, bitwise=True, schedule={}, log={"every": 4}) for name in ("whole", "extended")
    )
    assert_scored_with_the_best_weights(whole.train())
    assert_same_bits(extended.train("steps=8").train(nproc=2), whole)

    output = Command(["eval", whole.out, "--out", "each.csv", "--nproc", 2], tmp_path).expect(0).output
    scores = json.loads(output[output.index("{\n") : output.rindex("}") + 1])
    rows = list(csv.DictReader((tmp_path / "each.csv").read_text().splitlines()))
    assert [int(row["sample"]) for row in rows] == list(range(scores["samples"]))
    right = [row["accuracy"] in ("True", "1.0") for row in rows]
    assert sum(right) / len(rows) == pytest.approx(scores["accuracy"])


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_a_sharded_run_is_scored_too(tmp_path, sharding):
    assert_scored_with_the_best_weights(
        with_test_set(tmp_path, "run", sharding=sharding, micro_batch_size=9).train(nproc=2)
    )
