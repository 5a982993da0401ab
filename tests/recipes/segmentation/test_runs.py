import csv
import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

import samestep
from harness import Command, Run, assert_same_bits, real_data

OPEN = Image.open
# The full preset, cut to what a test can afford.
CUT = ["options.classes=3", "options.size=2", "options.network_path=[0,1,0]", "options.crop_size=33", "workers=0"]
CUT += [f"options.{part}_width=4" for part in ("stem", "aspp", "skip", "decoder")] + ["steps=2", "batch_size=4"]


def test_small_gives_the_same_bits_on_one_and_two_processes_and_across_a_resume(tmp_path, scenes):
    data = scenes.folders(tmp_path / "data", train=8, labels=range(12), size=(96, 128))
    settings = [f"options.data={data}", "bitwise=true", "steps=4", "eval.every=2", "log.every=1"]
    settings += ["options.crop_size=65", "options.drop_path_keep=0.8", "options.dropout=[0.5,0.1]"]
    one = Run(tmp_path / "one", "segmentation/small").train(*settings)
    two = Run(tmp_path / "two", "segmentation/small").train(*settings, "--stop-at", 3, nproc=2, status=75)
    assert_same_bits(two.train(*settings), one)
    last = one.metrics("val")[-1]
    assert last["samples"] == 3 and {"miou", "loss", "iou/sky", "iou/bicyclist"} <= set(last)
    pictures = [sorted(run.out.rglob("*.png")) for run in (one, two)]
    assert len(pictures[0]) == 6 and Image.open(pictures[0][0]).size == (3 * 128, 96)
    assert [file.read_bytes() for file in pictures[0]] == [file.read_bytes() for file in pictures[1]]


def test_from_training_through_eval_predict_and_export(tmp_path, folders, scenes):
    def command(*arguments):
        return Command([arguments[0], "run", *arguments[1:]], tmp_path).expect(0).output

    def scores(*arguments):
        output = command("eval", *arguments)
        return json.loads(output[output.index("{") :])

    # Mostly identities, as the time of an ONNX export follows the number of layers.
    np.save(tmp_path / "cell.npy", [[edge, 6 if edge == 19 else 3] for edge in (0, 1, 2, 4, 5, 8, 9, 13, 14, 19)])
    settings = [f"options.data={folders}", *CUT, "options.genotype=cell.npy", "options.aspp_dilations=[]", "steps=20"]
    settings += [
        "options.block_multiplier=1",
        "options.eval_scales=[1]",
        "options.eval_flip=false",
        "options.bn_momentum=0.5",
    ]
    run = Run(tmp_path / "run", "segmentation/small").train(*settings)
    assert scores() == {key: value for key, value in run.metrics("val")[-1].items() if key != "split"}
    truth = scenes.pair(tmp_path / "other/images/a.png", tmp_path / "other/masks/a.png", labels=(0, 2), size=(50, 67))
    other = scores("options.val_data=other")

    shutil.rmtree(folders), (tmp_path / "cell.npy").unlink()
    output = command("predict", "other/images", "--out", "masks")
    (row,) = csv.DictReader(output[output.index('"input"') :].splitlines())
    mask = np.array(Image.open(tmp_path / "masks/a.png"))
    assert (mask == truth).mean() == pytest.approx(other["pixel_accuracy"]) and len(np.unique(mask)) > 1
    assert float(row["share/2"]) == pytest.approx((mask == 2).mean(), abs=1e-6)
    assert Image.open(tmp_path / "masks/a.overlay.jpg").size == (67, 50)

    for name in ("model.pth", "model.onnx"):
        command("export", "--out", name)
    bare = torch.load(tmp_path / "model.pth", weights_only=True)
    torch.testing.assert_close({f"net.{key}": value for key, value in bare.items()}, run.weights(), rtol=0, atol=0)
    image = normalize(
        to_tensor(Image.open(tmp_path / "other/images/a.png")), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": image[None].numpy()})
    assert logits.shape == (1, 3, 50, 67) and (logits[0].argmax(0) == mask).mean() > 0.999


@pytest.mark.slow
def test_the_full_preset_shares_batch_norm_between_two_processes(tmp_path, folders):
    runs = [Run(tmp_path / f"on-{n}", "segmentation").train(f"options.data={folders}", *CUT, nproc=n) for n in (1, 2)]
    # The first norm sees the same images either way; only the spread between the micro-batches is new.
    local, shared = (run.weights() for run in runs)
    torch.testing.assert_close(
        local["net.stem.0.abn.running_mean"], shared["net.stem.0.abn.running_mean"], atol=1e-4, rtol=0
    )
    assert not torch.allclose(local["net.aspp.pooled.abn.running_var"], shared["net.aspp.pooled.abn.running_var"])


def test_the_official_preset_trains(tmp_path, folders):
    run = Run(tmp_path / "run", "segmentation/official").train(f"options.data={folders}", *CUT)
    assert run.summary()["status"] == "finished" and "net.stem.0.conv.bias" not in run.weights()


def test_the_published_schedule():
    from samestep.config.presets import find_preset
    from samestep.config.schema import Config
    from samestep.fileio import yaml_text
    from samestep.optim.schedules import make_schedule
    from samestep.units import RunSize

    config = Config.model_validate(yaml_text.parse(find_preset("segmentation").read_text(), "the preset")[0])
    rate = make_schedule(config.schedule, config.optimizer.lr, RunSize(config.batch_size, 185, config.steps))
    assert [rate(step) for step in (0, 500, 1000, 21_000)] == pytest.approx([5e-6, 3.873e-4, 0.03, 0.016077], rel=1e-4)
    assert rate(40_999) < 1e-5


def test_bad_input_ends_the_command_with_one_message(tmp_path, folders, scenes):
    def start(*more):
        return Run(tmp_path / "run", "segmentation").start(f"options.data={folders}", *CUT, *more)

    (tmp_path / "genotype.npy").write_text("0 7")
    start("options.genotype=genotype.npy").expect_error(2, str(tmp_path / "genotype.npy"), "no .npy file")
    scenes.pair(folders / "train/1.png", folders / "trainannot/1.png", labels=(0, 9))
    start().expect_error(1, "trainannot/1.png", "the label 9 is out of range")


def fit(job, out, **config):
    samestep.Trainer(job, {"batch_size": 4, "workers": 0, "eval": {"every": None}, **config}, out=out).fit()


def test_later_epochs_decode_nothing_and_the_cache_changes_no_bit(tmp_path, folders, tiny_job, monkeypatch):
    counts = []
    for cache in ({}, {"cache": 0}):
        torch.manual_seed(0)
        job = replace(tiny_job(folders, jitter=0.3), observer=None)  # the report's pictures are read too
        monkeypatch.setattr(Image, "open", opened := Mock(wraps=OPEN))
        fit(job, tmp_path / str(len(cache)), epochs=2, eval={"every": 1}, **cache)
        counts.append(opened.call_count)
    assert counts[1] - counts[0] == 2 * (4 + 3)  # all of the second epoch
    assert_same_bits(Run(tmp_path / "0"), Run(tmp_path / "1"))


def test_frozen_batch_norm_keeps_statistics_and_parameters(tmp_path, folders, tiny_job):
    job = tiny_job(folders, freeze_bn=True)
    before = {name: tensor.clone() for name, tensor in job.task.state_dict().items()}
    fit(job, tmp_path / "run", steps=2, micro_batch_size=1, eval={"every": 1})
    changed = {name for name, tensor in job.task.state_dict().items() if not torch.equal(tensor, before[name])}
    assert "net.stem.0.conv.weight" in changed and not [name for name in changed if "bn." in name]
    assert not any(module.training for module in job.task.modules() if isinstance(module, nn.BatchNorm2d))


def test_bfloat16_trains_and_scores(tmp_path, folders, tiny_job):
    fit(tiny_job(folders, class_balance=0.5, dice_weight=1), tmp_path / "run", steps=1, precision="bf16")
    assert 0 < Run(tmp_path / "run").metrics("val")[-1]["loss"] < 10


@pytest.mark.slow
def test_small_learns_real_streets(tmp_path):
    settings = ["steps=60", "batch_size=4", "options.scale_range=[0.2,0.2]", "options.crop_size=[72,96]"]
    settings += ["options.eval_scales=[0.2]", "options.eval_flip=false", "eval.every=60"]
    run = Run(tmp_path / "run", "segmentation/small").train(f"options.data={real_data('streets')}", *settings)
    last = run.metrics("val")[-1]
    # The commonest class everywhere would score 0.03.
    assert last["samples"] == 101 and last["miou"] > 0.15 and last["iou/sky"] > 0.5
