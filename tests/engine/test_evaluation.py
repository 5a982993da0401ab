import sys

import pytest
import torch

import samestep
from harness import NOISY, TASKS, Run
from small_tasks import Plain, trainer

sys.path.insert(0, str(TASKS))
import ordinary
import scored

SCORED = {"recipe": f"{TASKS / 'scored.py'}:build", "eval": {"batch_size": 8}, "workers": 1}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "length"), [("large", 101), ("tiny", 2)])
def test_every_kind_of_result_equals_one_pass_over_the_set(name, length, unbroken):
    (line,) = unbroken(SCORED).metrics()
    scores, labels, indices = scored.data(length).tensors
    group, auroc, pearson = scored.metrics()
    right = (scores.argmax(1) == labels).sum()
    expected = {
        "samples": length,
        "accuracy": right / length,
        "batch_mean": (length - 1) / 2,
        "weighted": (scores[:, 0] * labels).sum() / labels.sum(),
        "right": right,
        "collected": length,
        "in_order": 1,
        "auroc": auroc(scores, labels),
        "pearson": pearson(scores[:, 0], indices.float()),
        **{f"group/{key}": value for key, value in group(scores, labels).items()},
    }
    found = {key.removeprefix(f"{name}/"): value for key, value in line.items() if key.startswith(f"{name}/")}
    assert found == pytest.approx({key: float(value) for key, value in expected.items()}, abs=1e-5)
    assert line["samples"] == 103


def test_results_do_not_depend_on_the_process_count(unbroken):
    assert unbroken(SCORED, nproc=3).metrics() == unbroken(SCORED).metrics()


class Scripted(ordinary.Rare):
    scores = (3.0, float("nan"), 5.0, 5.0, 5.05, 4.0, 9.0, 1.0)

    def evaluate(self, batch):
        return {"score": self.scores[self.step - 1], "bias": self.net.bias[0]}


def fit(folder, stop_at=None, task=Scripted, **settings):
    config = {"steps": 8, "batch_size": 8, "ema": {"decay": 0.5}, "eval": {"every": 1, "monitor": "score", **settings}}
    return samestep.Trainer(samestep.Job(task(), ordinary.data(), ordinary.data()), config, out=folder).fit(
        stop_at=stop_at
    )


@pytest.mark.parametrize(("settings", "step"), [({}, 7), ({"mode": "min"}, 8), ({"weights": "ema"}, 7)])
def test_the_best_weights_are_those_that_were_evaluated(settings, step, tmp_path):
    summary, run = fit(tmp_path, **settings), Run(tmp_path)
    assert summary["best"] == {"step": step, "monitor": "score", "value": Scripted.scores[step - 1]}
    assert run.weights("best")["net.bias"][0] == run.metrics("val")[step - 1]["bias"]
    assert run.weights(settings.get("weights", "model"))["net.bias"][0] == summary["val"]["bias"]
    assert run.metrics("val")[1]["score"] is None


@pytest.mark.parametrize(
    ("settings", "last"),
    [({"patience": 2}, 8), ({"patience": 2, "min_delta": 0.1}, 5), ({"patience": 1}, 2), ({"target": 5}, 3)],
)
def test_early_stopping_counts_across_a_resume(settings, last, tmp_path):
    fit(tmp_path, stop_at=4, **settings)
    summary = fit(tmp_path, **settings)
    assert (summary["status"], summary["step"]) == ("finished", last)
    assert [line["step"] for line in Run(tmp_path).metrics("val")] == list(range(1, last + 1))
    assert Run(tmp_path).metrics("train")[-1]["step"] == last


def test_early_stopping_on_several_processes(new_run):
    run = new_run(NOISY, eval={"every": 2, "monitor": "index", "patience": 2})
    run.start(nproc=2).expect(0, "highest index", "early stopping")
    run.start().expect(0, "already finished, at step 6")


def test_evaluation_can_grow_more_frequent(tmp_path):
    fit(tmp_path, every=[{"every": "24 samples"}, {"every": 1, "after": "75%"}])
    assert [line["step"] for line in Run(tmp_path).metrics("val")] == [3, 6, 7, 8]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.ones(3), "one value a sample"),
        (samestep.Sum(torch.ones(3)), "summarize"),
        (["a"] * 8, "samestep.Collect"),
    ],
)
def test_a_result_that_cannot_be_logged_is_explained(result, message, tmp_path):
    class Wrong(Scripted):
        def evaluate(self, batch):
            return {"score": result}

    with pytest.raises(samestep.InputError, match=message):
        fit(tmp_path, task=Wrong)


def test_the_default_evaluation_takes_a_gradient_penalty(tmp_path):
    class Penalised(Plain):
        def loss(self, batch):
            (slope,) = torch.autograd.grad(self.net[0](batch[0].requires_grad_()).sum(), batch[0], create_graph=True)
            return {"loss": slope.square().mean(), "one": torch.ones(1)}

    scores = trainer(task := Penalised(), tmp_path).fit()["val"]
    assert scores == pytest.approx({"samples": 40, "one": 1, "loss": task.net[0].weight.sum(0).square().mean().item()})
