"""Masks in black and white or in colours, a pretrained backbone, and prediction in tiles."""

import logging

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import samestep
from harness import Command, Run, assert_same_bits, real_data
from samestep.recipes.segmentation.pyramid import Pyramid
from samestep.recipes.segmentation.recipe import build
from samestep.recipes.segmentation.tiles import in_tiles

PALETTE = {"road": "#804080", "sky": [70, 130, 180], "snow": "white"}
COLOURS = np.array([[128, 64, 128], [70, 130, 180], [255, 255, 255]], np.uint8)
SMALL = [
    f"options.{option}" for option in ("backbone=test_resnet", "pretrained=false", "crop_size=32", "decoder_width=4")
]
SMALL += ["steps=3", "batch_size=4", "micro_batch_size=2", "bitwise=true"]


def repaint(folder, paint):
    for file in folder.glob("*annot/*.png"):
        paint(np.array(Image.open(file))).save(file)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colours_give_the_labels_of_numbers(folders, tiny_job, mode):
    expected = [sample["label"] for sample in tiny_job(folders).val]
    repaint(folders, lambda mask: Image.fromarray(COLOURS[mask]).convert(mode, palette=Image.Palette.ADAPTIVE))
    job = tiny_job(folders, classes=None, palette=PALETTE)
    assert job.metadata["classes"] == list(PALETTE) and np.array_equal([own["label"] for own in job.val], expected)
    two = {name: PALETTE[name] for name in ("road", "sky")}
    ignoring = tiny_job(folders, classes=None, palette=two, ignore_label="#fff")
    assert np.array_equal(ignoring.val[0]["label"], np.where(expected[0] == 2, 255, expected[0]))
    with pytest.raises(samestep.SampleError, match="the colour #ffffff") as caught:
        tiny_job(folders, classes=None, palette=two).val[0]
    assert caught.value.filename.endswith("valannot/0.png")


@pytest.mark.parametrize("mode", ["L", "RGB", "1"])
def test_black_and_white_masks_are_read_or_get_the_fix(folders, tiny_job, caplog, mode):
    expected = tiny_job(folders).val[0]["label"] > 0
    repaint(folders, lambda mask: Image.fromarray(mask > 0).convert(mode))
    with caplog.at_level(logging.WARNING):
        tiny_job(folders, classes=["skin", "lesion"])
    assert ("'lesion'" in caplog.text and "options.ignore_label=null" in caplog.text) == (mode != "1")
    for options in ({"classes": 2, "ignore_label": None}, {"classes": None, "palette": {"skin": 0, "lesion": 255}}):
        assert np.array_equal(tiny_job(folders, **options).val[0]["label"], expected)


def test_indices_that_an_editor_has_shuffled_are_pointed_out(folders, tiny_job, caplog):
    def save(file, order):
        mask = Image.fromarray(np.array(order, np.uint8).take(np.array(Image.open(file))))
        mask.putpalette(COLOURS[np.argsort(order)].tobytes())
        mask.save(file)

    for number, order in enumerate(([0, 1, 2], [0, 1, 2], [2, 1, 0])):
        save(folders / f"trainannot/{number}.png", order)
        tiny_job(folders)
        assert ("give options.palette" in caplog.text) == (number == 2)


@torch.no_grad()
def test_the_class_prior_counts_only_outside_training(folders):
    counts = np.bincount(np.ravel([np.array(Image.open(file)) for file in folders.glob("trainannot/*")]))
    images, logits = torch.randn(2, 3, 32, 32), []
    for power in (0, 0.5):
        torch.manual_seed(0)
        job = build(folders, classes=3, backbone="test_resnet", pretrained=False, decoder_width=4, class_prior=power)
        job.initialize()
        logits.append([job.task.train(mode).net(images) for mode in (True, False)])
    assert torch.equal(logits[0][0], logits[1][0])
    factors = (logits[1][1] - logits[0][1]).exp()[0, :, 0, 0]
    assert factors.tolist() == pytest.approx((counts / counts.sum()) ** 0.5, rel=1e-4)


def test_a_backbone_gives_the_same_bits_from_colours_on_two_processes_and_across_a_resume(tmp_path, folders):
    settings = [*SMALL, f"options.data={folders}", f"options.test_data={folders / 'val'}"]
    numbers = Run(tmp_path / "numbers", "segmentation/pretrained").train(*settings, "options.classes=[road,sky,snow]")
    repaint(folders, lambda mask: Image.fromarray(COLOURS[mask]))
    settings.append(f"options.palette={PALETTE}")
    colours = Run(tmp_path / "colours", "segmentation/pretrained").train(*settings, "--stop-at", 2, status=75)
    assert_same_bits(colours.train(*settings, nproc=2), numbers)
    assert colours.summary()["test"]["miou"] == colours.summary()["val"]["miou"]

    Command(["predict", colours.out, folders / "val/0.png", "tile=32", "--out", "masks"], tmp_path).expect(0)
    mask = Image.open(tmp_path / "masks/0.png")
    assert mask.size == (48, 40) and np.array_equal(mask.convert("RGB"), COLOURS[np.array(mask)])


@torch.no_grad()
@pytest.mark.parametrize(
    "name",
    ["test_resnet", "test_vit", "test_efficientnet"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("swin_tiny_patch4_window7_224", "convnext_atto")],
)
def test_a_backbone_takes_timms_weights_and_any_size(tmp_path, name):
    whole = timm.create_model(name).eval()
    safetensors.torch.save_file(whole.state_dict(), file := tmp_path / "weights.safetensors")
    net = Pyramid(name, 3, 4).eval()
    net.load_backbone(file)
    assert torch.equal(
        next(p for p in net.backbone.parameters() if p.dim() == 4), next(p for p in whole.parameters() if p.dim() == 4)
    )
    for size in ((1, 1), (50, 67)):
        assert net(torch.randn(2, 3, *size)).shape == (2, 3, *size)
    with pytest.raises(samestep.InputError, match="does not fit"):
        Pyramid("test_convnext", 3, 4).load_backbone(file)


@pytest.mark.slow
@torch.no_grad()
def test_onnx_takes_any_size(tmp_path, folders):
    run = Run(tmp_path / "run", "segmentation/pretrained").train(*SMALL, f"options.data={folders}", "options.classes=3")
    Command(["export", run.out, "--out", "model.onnx"], tmp_path).expect(0)
    net, session = (
        Pyramid("test_resnet", 3, 4, 16, class_prior=0.2).eval(),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    net.load_state_dict({key.removeprefix("net."): value for key, value in run.weights().items()})
    for images in (torch.randn(1, 3, 50, 67), torch.randn(3, 3, 64, 32)):
        (logits,) = session.run(["logits"], {"images": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), net(images), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("size", "side"), [((300, 470), 64), ((33, 700), 100), ((2100, 2050), None)])
def test_tiles_give_the_whole_images_result(size, side):
    def classify(image):
        """A pixel's class depends on what lies 20 pixels from it."""
        seen.append(image[0].numel())
        padded = torch.nn.functional.pad(image[0], (20, 20, 20, 20))
        return padded[40:, 40:] ^ padded[:-40, :-40]

    image, seen = torch.randint(256, (3, *size), dtype=torch.uint8), []
    assert torch.equal(in_tiles(classify, image, side, 1), classify(image)) and max(seen[:-1]) < seen[-1]


@pytest.mark.slow
def test_real_streets_give_the_same_bits_as_colours(tmp_path):
    streets, colours = real_data("streets"), np.random.default_rng(0).integers(0, 256, (12, 3), np.uint8)
    for split in ("train", "val"):
        (tmp_path / f"{split}annot").mkdir()
        (tmp_path / split).symlink_to(streets / split)
        for file in (streets / f"{split}annot").iterdir():
            painted = Image.fromarray(colours[np.array(Image.open(file))])
            painted.save(tmp_path / f"{split}annot" / file.name, compress_level=1)
    names = [*build(streets, classes="camvid", size=2).metadata["classes"], "void"]
    palette = {name: f"#{colour.tobytes().hex()}" for name, colour in zip(names, colours, strict=True)}
    settings = ["steps=8", "options.eval_scales=[0.2]", "options.eval_flip=false", "options.pretrained=false"]
    numbers = Run(tmp_path / "numbers", "segmentation/pretrained").train(*settings, f"options.data={streets}")
    settings += [f"options.data={tmp_path}", f"options.palette={palette}"]
    assert_same_bits(Run(tmp_path / "colours", "segmentation/pretrained").train(*settings), numbers)
