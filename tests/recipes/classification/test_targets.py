"""Classes, labels and numbers from a table: against a plain loop and torchmetrics, and on through to the exports."""

import copy
import csv
import json
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics.functional as metrics
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import samestep
from harness import Command, Run, assert_same_bits
from samestep.recipes.classification import scores, serving
from samestep.recipes.classification.recipe import build
from samestep.recipes.classification.splits import balancing_weights
from samestep.serving import SavedModel

TINY = {"model": "test_resnet", "pretrained": False, "image_size": 32}
QUICK = [f"options.{key}={value}" for key, value in TINY.items()]
QUICK += ["options.freeze=0", "options.freeze_batch_norm=false", "options.eval_size=null", "workers=0"]
QUICK += ["steps=4", "batch_size=6", "micro_batch_size=2", "eval.every=2", "eval.batch_size=2", "bitwise=true"]
COLUMNS = {"class": ["colour"], "labels": ["odd", "blue"], "number": ["age", "price"]}


@pytest.fixture
def tables(pictures, table):
    """For training and validation, with columns for every target."""
    rows = [
        [*row, n % 2, int(row[1] == "blue"), 20 + n % 3 * 9.5 + n / 8, 1000 - n**2] for n, row in enumerate(pictures)
    ]
    header = ["file", "colour", "odd", "blue", "age", "price"]
    return table(rows[:15], header, "train.csv"), table(rows[15:], header, "val.csv")


def make_job(tables, target, **options):
    torch.manual_seed(0)
    return build(*tables, target=target, label_column=COLUMNS[target], **TINY | options)


def reference_scores(target, answers, truth):
    count = answers.shape[1]
    if target == "number":
        errors = metrics.mean_absolute_error(answers, truth)
        return {"mae": errors, "r2": metrics.r2_score(answers, truth)}
    kind = (
        {"task": "multiclass", "num_classes": count}
        if target == "class"
        else {"task": "multilabel", "num_labels": count}
    )
    functions = {"f1": metrics.f1_score, "auroc": metrics.auroc}
    functions |= {"balanced_accuracy": metrics.accuracy} if target == "class" else {"map": metrics.average_precision}
    return {name: function(answers, truth.long(), average="macro", **kind) for name, function in functions.items()}


@pytest.mark.parametrize("target", COLUMNS)
def test_training_equals_a_plain_loop_with_torchmetrics(tmp_path, tables, target):
    job = make_job(tables, target)
    net = copy.deepcopy(job.task.double().net).train()
    (images, truth, _), (val_images, val_truth, _) = (job.collate(list(data)) for data in (job.train, job.val))
    mean, std = (torch.tensor(job.metadata["preprocessing"][key]).view(3, 1, 1) * 255 for key in ("mean", "std"))
    images, val_images = ((each.movedim(-1, 1).double() - mean) / std for each in (images, val_images))
    centre, spread = truth.double().mean(0), truth.double().std(0, correction=0)
    loss, answer = {
        "class": (F.cross_entropy, lambda out: out.softmax(1)),
        "labels": (lambda out, y: F.binary_cross_entropy_with_logits(out, y.double()), torch.sigmoid),
        "number": (lambda out, y: F.mse_loss(out, (y - centre) / spread), lambda out: out * spread + centre),
    }[target]
    optimizer = torch.optim.SGD(net.parameters(), 0.02)
    for _ in range(4):
        optimizer.zero_grad()
        loss(net(images), truth).backward()
        optimizer.step()

    config = {"steps": 4, "batch_size": 15, "workers": 0, "optimizer": {"name": "sgd", "lr": 0.02}}
    samestep.Trainer(job, config | {"eval": {"batch_size": 4, "every": None}}, out=tmp_path / "run").fit()
    torch.testing.assert_close(job.task.net.state_dict(), net.state_dict(), rtol=1e-6, atol=1e-7)
    outputs, logged = net.eval()(val_images).detach(), Run(tmp_path / "run").summary()["val"]
    expected = reference_scores(target, answer(outputs), val_truth) | {"loss": loss(outputs, val_truth)}
    assert {name: logged[name] for name in expected} == pytest.approx({k: float(v) for k, v in expected.items()}, 1e-5)


@given(st.integers(0, 2**16))
def test_scores_with_ties_equal_torchmetrics(seed):
    torch.manual_seed(seed)
    coarse, classes = torch.randint(1, 6, (30, 3)) / 7, torch.arange(30) % 3
    ticks = (torch.rand(30, 3) < 0.3) | F.one_hot(classes).bool()
    for target, truth, found in (
        ("class", classes, scores.of_classes(coarse.argmax(1), classes, coarse)),
        ("labels", ticks, scores.of_labels(coarse, ticks, "abc")),
    ):
        for name, value in reference_scores(target, coarse, truth).items():
            assert found[name] == pytest.approx(float(value), abs=1e-6), name


@torch.no_grad()
@pytest.mark.parametrize(("target", "fit"), [("class", "crop"), ("labels", "pad"), ("number", "squash")])
def test_predict_and_the_exported_folder_see_what_validation_does(tmp_path, tables, target, fit):
    job = make_job(tables, target, image_size=(64, 32), fit=fit)
    model = SavedModel({}, dict(job.metadata), job.task.eval().state_dict(), torch.device("cpu"))
    image, file = job.val[0][0], job.val.files[0]
    predictor = serving.predictor(model)
    assert image.shape == job.train[0][0].shape == (64, 32, 3) and np.array_equal(predictor.read(file), image)
    assert (job.task.normalize(image[None])[..., :20, :].abs().max() < 0.01) == (fit == "pad")
    if fit == "squash":
        assert np.array_equal(image, Image.open(file).resize((32, 64), Image.Resampling.BILINEAR))

    for name, content in serving.exports(model).folder().items():
        (tmp_path / name).write_bytes(content)
    net, prepare, names = runpy.run_path(tmp_path / "load.py")["load"]()
    torch.testing.assert_close(prepare(file), job.task.normalize(image[None])[0], rtol=0, atol=0.04)
    outputs, record = net(job.task.normalize(image[None]))[0], predictor.answer([image.numpy()])[0].record
    if target == "class":
        assert record["class"] == names[outputs.argmax()]
    else:
        column, values = ("value", outputs) if target == "number" else ("probability", outputs.sigmoid())
        assert [record[f"{column}/{name}"] for name in names] == pytest.approx(values.tolist(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["labels", pytest.param("number", marks=pytest.mark.slow)])
def test_the_same_bits_on_three_processes_across_a_resume_and_in_the_test(tmp_path, tables, target):
    settings = [*QUICK, f"options.data={tables[0]}", f"options.test_data={tables[1]}", f"options.target={target}"]
    settings += [f"options.label_column={COLUMNS[target]}", "options.val_share=0.3", "options.fit=pad"]
    whole = Run(tmp_path / "whole", "classification/small").train(*settings)
    broken = Run(tmp_path / "broken", "classification/small").train(*settings, "--stop-at", 3, status=75)
    assert not broken.metrics("test")
    assert_same_bits(broken.train(*settings, nproc=3), whole)
    assert whole.summary()["best"]["monitor"] == {"labels": "map", "number": "r2"}[target]
    for name in ("data", "batch", "val", "test"):
        assert len({(run.out / "review" / f"{name}.json").read_bytes() for run in (whole, broken)}) == 1
    Command(["report", whole.out], tmp_path).expect(0)
    page = (whole.out / "report.html").read_text()
    assert page.count({"labels": "Wrongly given", "number": "<figcaption>age"}[target]) >= 2  # validation and test


def test_a_finished_run_is_tested_once_and_eval_writes_each_result(tmp_path, tables):
    settings = [*QUICK, f"options.data={tables[0]}", "eval.monitor=loss", "eval.mode=max"]
    run = Run(tmp_path / "run", "classification/small").train(*settings)
    weights = (run.out / "model.safetensors").read_bytes()
    for _ in range(2):
        run.train(*settings, f"options.test_data={tables[1]}")
    (tested,) = run.metrics("test")
    assert (run.out / "model.safetensors").read_bytes() == weights and len(run.events("start")) == 2

    arguments = ["eval", run.out, "--weights", "best", "--data", tables[1], "--out"]
    output = Command([*arguments, "each.csv"], tmp_path).expect(0).output
    scored = json.loads(output[output.index("{\n") : output.rindex("}") + 1])
    assert scored.pop("step") == tested["weights_step"] and scored.items() <= tested.items()
    rows = list(csv.DictReader((tmp_path / "each.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 9 and np.mean([row["truth"] == row["class"] for row in rows]) == pytest.approx(tested["top1"])
    assert np.mean([float(row["loss"]) for row in rows]) == pytest.approx(tested["loss"], rel=1e-5)
    Command([*arguments, tables[0], "--overwrite"], tmp_path).expect_error(2, "or its data")


def test_balance_draws_each_class_alike_and_an_uneven_set_is_pointed_out(pictures, table, caplog):
    file = table([name, "rare" if number < 2 else "common"] for number, (name, _) in enumerate(pictures))
    assert build(file, **TINY).sample_weights is None and "options.balance=true" in caplog.text
    job = build(file, balance=True, **TINY)
    assert np.bincount(job.train.labels, job.sample_weights) == pytest.approx([1, 1])
    assert balancing_weights(np.array([[1, 1], [1, 0], [0, 0], [1, 0]], bool), 2) == pytest.approx([1, 1 / 3, 1, 1 / 3])
