"""`samestep verify` passes a sound task, and names the cause for others."""

import pytest

from harness import GAN, TASKS, Command


@pytest.mark.slow
def test_a_sound_task_passes(new_run, tmp_path):
    command = Command(["verify", new_run(GAN).config], tmp_path).expect(0, "The promises hold")
    assert command.output.count("the same bits") == 3 and command.output.count("the same, within") == 2
    assert not (tmp_path / "run").exists()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("mistake", "differs", "cause"),
    [
        ("generator", ["two processes", "resumed"], "A private generator is drawn from: train.rng."),
        ("state", ["resumed"], "State outside state_dict changes in training: task.temperature."),
        (
            "unsorted",
            ["another order"],
            "unsorted file list: the result follows the order in which a folder is listed, "
            f"at {TASKS}/unsound.py, line 15.",
        ),
        pytest.param("set", ["another order"], "the order of a set", marks=pytest.mark.slow),
        pytest.param(
            "unseeded",
            ["two processes", "resumed", "another order"],
            "does not follow from the seed",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_names_the_cause(mistake, differs, cause, new_run, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(24):
        (tmp_path / "data" / f"{number}.txt").write_text(str(number))
    run = new_run(
        {"recipe": f"{TASKS}/unsound.py:build", "options": {"data": "data", "mistake": mistake}, "batch_size": 4}
    )
    output = Command(["verify", run.config], tmp_path).expect(1, cause).output
    failed = [line for line in output.splitlines() if line.endswith("DIFFERENT")]
    assert len(failed) == len(differs) and all(word in line for word, line in zip(differs, failed, strict=True))
    assert output.count("Likely cause") == 1


def test_a_task_that_cannot_be_built_is_bad_input(new_run, tmp_path):
    Command(["verify", new_run(GAN).config, "options.colour=1"], tmp_path).expect_error(
        2, "options.colour: unknown key"
    )


@pytest.mark.parametrize(
    ("task", "status", "said"),
    [
        ("Unsaved", 1, "Against a plain loop: DIFFERENT"),
        pytest.param("Sensitive", 0, "Against a plain loop: undecided", marks=pytest.mark.slow),
        pytest.param("Chained", 0, "no plain equivalent: its forward pass changes scale.", marks=pytest.mark.slow),
    ],
)
def test_it_compares_with_a_plain_loop(task, status, said, new_run, tmp_path):
    run = new_run({"recipe": f"{TASKS}/not_plain.py:build", "options": {"task": task}, "batch_size": 4})
    assert Command(["verify", run.config], tmp_path).expect(status, said).output.count("the same bits") == 3


@pytest.mark.slow
def test_a_loss_over_the_whole_batch_has_a_plain_equivalent(new_run, tmp_path):
    run = new_run({"recipe": f"{TASKS}/contrastive.py:build", "options": {"noisy": True}, "batch_size": 6})
    Command(["verify", run.config], tmp_path).expect(0, "Against a plain loop: the same")
