"""The presets, run by the real command."""

import csv
import json
import runpy
import shutil
from dataclasses import replace
from unittest.mock import Mock

import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from torchvision import datasets, models, transforms

import samestep
from harness import Command, Run, assert_same_bits, real_data
from samestep.recipes.classification.recipe import build

QUICK = [
    *("options.pretrained=false", "options.image_size=32", "options.eval_size=48", "options.model=mnasnet"),
    *("steps=4", "batch_size=8", "micro_batch_size=4", "eval.every=2"),
]


@pytest.fixture
def data(tmp_path):
    """Ten photos of each of three classes."""
    for name in ("daisy", "roses", "tulips"):
        for split, count in (("train", 7), ("val", 3)):
            (folder := tmp_path / "data" / split / name).mkdir(parents=True)
            for file in sorted((real_data("photos") / split / name).iterdir())[:count]:
                shutil.copyfile(file, folder / file.name)
    return tmp_path / "data"


def test_the_saved_model_is_enough_to_repeat_the_scores_with_torchvision(tmp_path, data):
    original = models.resnet18().state_dict()
    torch.save(original, tmp_path / "start.pth")
    options = [f"options.data={data}", "options.model=resnet", f"options.weights={tmp_path / 'start.pth'}"]
    run = Run(tmp_path / "run", "classification").train(*QUICK, *options, "options.freeze=1", "--stop-at", 1, status=75)
    (tmp_path / "start.pth").unlink()  # a resume does without it
    run.train(*QUICK, *options, "options.freeze=1")

    with safe_open(run.out / "model.safetensors", "pt") as file:
        classes, recipe = (json.loads(file.metadata()[key]) for key in ("classes", "preprocessing"))
    net = models.resnet18(num_classes=len(classes)).eval()
    net.load_state_dict({name.removeprefix("net."): value for name, value in run.weights().items()})
    steps = [transforms.Resize(recipe["resize"]), transforms.CenterCrop(recipe["crop"]), transforms.ToTensor()]
    val = datasets.ImageFolder(data / "val", transforms.Compose(steps))
    images, labels = torch.utils.data.default_collate(list(val))
    logits = net(transforms.Normalize(recipe["mean"], recipe["std"])(images)).detach()

    scores = run.metrics("val")[-1]
    assert classes == val.classes and (scores["samples"], scores["top5"]) == (9, 1)
    assert scores["loss"] == pytest.approx(float(torch.nn.functional.cross_entropy(logits, labels)), rel=0.02)
    changed = {name for name, value in net.state_dict().items() if not torch.equal(value, original[name])}
    assert changed == {"fc.weight", "fc.bias"}  # not even a batch norm's statistics


def test_from_training_through_eval_predict_and_export(tmp_path, data):
    def command(*arguments, status=0):
        return Command([arguments[0], "run", *arguments[1:]], tmp_path).expect(status).output

    def scores(*arguments):
        output = command("eval", *arguments)
        return json.loads(output[output.index("{") :])

    options = [
        f"options.data={data}",
        "options.model=test_resnet",
        "options.freeze=0",
        "options.freeze_batch_norm=false",
    ]
    run = Run(tmp_path / "run", "classification/small").train(*QUICK, *options)
    logged = {key: value for key, value in run.metrics("val")[-1].items() if key != "split"}
    assert scores() == logged and not [key for key in run.weights() if not key.startswith("net.")]
    shutil.copytree(data / "val/tulips", tmp_path / "other/tulips")
    other = scores("options.val_data=other")
    assert (other["samples"], other["top1"]) == (3, logged["top1/tulips"]) and "top1/daisy" not in other

    shutil.rmtree(data)
    files = sorted((tmp_path / "other/tulips").iterdir())
    (tmp_path / "other/empty.jpg").touch()
    command("predict", "other", "top=2", "--out", "classes.csv", status=2)
    failed, *rows = csv.DictReader((tmp_path / "classes.csv").read_text().splitlines())
    assert "not an image" in failed["error"] and [tmp_path / row["input"] for row in rows] == files
    assert sum(row["class"] == "tulips" for row in rows) / 3 == pytest.approx(other["top1"])

    command("export", "--out", "model.onnx")
    command("export", "--format", "folder", "--out", "folder")
    net, prepare, classes = runpy.run_path(tmp_path / "folder/load.py")["load"]()  # plain timm
    images = torch.stack(list(map(prepare, files)))
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": images.numpy()})
    torch.testing.assert_close(torch.tensor(logits), net(images), rtol=1e-4, atol=1e-5)
    for row, probabilities in zip(rows, torch.tensor(logits).softmax(1).tolist(), strict=True):
        for ending in ("", "_2"):
            expected = probabilities[classes.index(row[f"class{ending}"])]
            assert float(row[f"probability{ending}"]) == pytest.approx(expected, abs=1e-3)
        assert float(row["probability"]) >= float(row["probability_2"]) and "class_3" not in row


@pytest.mark.slow
def test_a_run_with_every_augmentation_resumes_to_the_same_bits_on_two_processes(tmp_path, data):
    options = ["options.mixup=0.4", "options.cutmix=1", "options.color_jitter=0.2", "options.auto_augment=randaugment"]
    arguments = [*QUICK, *options, f"options.data={data / 'train'}", "options.freeze=0", "bitwise=true"]
    whole = Run(tmp_path / "whole", "classification/small")
    whole.start(*arguments).expect(0, "3 of the 21 images are held out")
    broken = Run(tmp_path / "broken", "classification/small").train(*arguments, "--stop-at", 1, status=75)
    assert_same_bits(broken.train(*arguments, nproc=2), whole)


def test_odd_files_are_read_and_a_damaged_one_is_named(tmp_path, data):
    shutil.copytree(real_data("odd-images") / "pngsuite", data / "val" / "daisy" / "ünusual ones")
    Image.new("L", (40, 30)).save(data / "val" / "roses" / "GREY.BMP")
    (data / "val" / "roses" / "._GREY.BMP").write_text("resource fork")
    (data / "val" / "tulips" / "cut.jpg").write_bytes(next((data / "val" / "tulips").iterdir()).read_bytes()[:2000])
    arguments = [*QUICK, f"options.data={data}", "steps=1"]
    Run(tmp_path / "stops", "classification").start(*arguments).expect_error(1, "cut.jpg", "bad_samples=skip")
    run = Run(tmp_path / "skips", "classification").train(*arguments, "bad_samples=skip")
    assert run.metrics("val")[-1]["samples"] == 9 + 1 + len(list(data.rglob("*.png")))


def test_a_class_that_training_lacks_ends_the_command_with_status_2(tmp_path, data):
    (data / "val" / "roses").rename(data / "val" / "rose")
    command = Run(tmp_path / "run", "classification/small").start(*QUICK, f"options.data={data}")
    command.expect_error(2, "'rose', which training lacks")


@pytest.mark.parametrize("crop", [{"flip": True}, {"random_crop": 0.5}], ids=str)
def test_later_epochs_decode_nothing_and_the_cache_changes_no_bit(tmp_path, data, crop, monkeypatch):
    original, counts = Image.open, []
    for cache in ({}, {"cache": 0}):
        monkeypatch.setattr(Image, "open", opened := Mock(wraps=original))
        torch.manual_seed(0)
        job = build(data, model="test_resnet", pretrained=False, image_size=32, **crop)
        job = replace(job, observer=None)  # the report's pictures are read too
        config = {"epochs": 2, "batch_size": 21, "workers": 0, **cache}
        samestep.Trainer(job, config, out=tmp_path / str(len(cache))).fit()
        counts.append(opened.call_count)
    assert counts[1] - counts[0] == 21 + 9  # all of the second epoch
    assert_same_bits(Run(tmp_path / "0"), Run(tmp_path / "1"))
