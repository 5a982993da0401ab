"""Folders, tiles and corruptions on the way in; samples and tiled restorations on the way out."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

import samestep
from harness import real_data
from samestep.recipes.graph.diffusion.data import Tiles, corrupt, to_bytes
from samestep.recipes.graph.diffusion.predictors import Restorations, Samples
from samestep.recipes.graph.diffusion.process import Process
from samestep.recipes.graph.diffusion.unet import UNet
from samestep.recipes.graph.photos import find_photos


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, training, hold_out=True):
    return {file.relative_to(root).as_posix() for file in find_photos(root, training, hold_out, 0.25).files}


def pixels_of(answer):
    return np.asarray(Image.open(io.BytesIO(answer.files[".png"])))


@pytest.mark.parametrize(
    ("train", "val", "unused"),
    [({"train/a/1.png"}, {"val/a/2.png"}, {"test/3.png"}), ({"1.png", "a/2.png"}, {"Validation/3.png"}, set())],
)
def test_a_folder_of_splits_is_taken_as_it_is(tmp_path, train, val, unused):
    touch(tmp_path, train | val | unused)
    assert (found(tmp_path, True), found(tmp_path, False)) == (train, val)


@pytest.mark.parametrize("folders", [["."], ["train"], ["train", "bus"]])
def test_without_a_validation_folder_names_decide_what_is_held_out(tmp_path, folders):
    names = {Path(folders[number % len(folders)], f"{number}.png").as_posix() for number in range(20)}
    for place in ("here", "there"):
        touch(tmp_path / place, names)
    train, val = found(tmp_path / "here", True), found(tmp_path / "here", False)
    assert len(val) == 5 and train == names - val and found(tmp_path / "there", False) == val
    assert found(tmp_path / "here", True, hold_out=False) == names


@pytest.mark.parametrize(("names", "text"), [([], "no folder"), (["a.txt"], "no images"), (["a.png"], "one image")])
def test_an_unusable_folder_is_named(tmp_path, names, text):
    touch(tmp_path / "photos", names)
    with pytest.raises(samestep.InputError, match=text):
        Tiles(tmp_path / "photos", hold_out=True)


def test_validation_takes_the_centre_and_training_any_tile_or_its_mirror(tmp_path):
    pixels = np.arange(8 * 10 * 3, dtype=np.uint8).reshape(8, 10, 3)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    random.seed(0)

    def tiles(training):
        dataset = Tiles(tmp_path, training, size=8)
        return {to_bytes(dataset[0]["hq"]).permute(1, 2, 0).numpy().tobytes() for _ in range(60)}

    assert tiles(False) == {pixels[:, 1:9].tobytes()}
    assert tiles(True) == {pixels[:, left : left + 8][:, ::way].tobytes() for left in range(3) for way in (1, -1)}


def test_odd_and_tiny_images_give_tiles_with_mostly_mild_corruptions():
    random.seed(0)
    dataset = Tiles(real_data("odd-images"), size=48, resize=64, scale=4)
    samples = [dataset[index] for index in range(len(dataset))]
    assert {(sample["hq"].shape, sample["lq"].shape) for sample in samples} == {((3, 48, 48), (3, 12, 12))}
    strengths = torch.cat([sample["corruption"] for sample in samples])
    assert float(strengths.mean()) == pytest.approx(1 - 2 / np.pi, abs=3 * 0.31 / len(strengths) ** 0.5)


def test_each_strength_does_more_damage():
    noise = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    image = Image.fromarray(noise).resize((48, 48))
    mild, jpeg, blur = (
        np.square(np.asarray(corrupt(image, *strengths), float) - np.asarray(image)).mean()
        for strengths in [(0, 0), (1, 0), (0, 1)]
    )
    assert 0 < 1.5 * mild < min(jpeg, blur)


class Enlarger(nn.Module):
    """Is sure that the clean image is its condition with each pixel doubled."""

    def __init__(self, process):
        super().__init__()
        self.shares, self.unused, self.seen = process.chain.alpha_bar.float(), nn.Parameter(torch.zeros(1)), set()

    def forward(self, noisy, time, small, strengths):
        self.seen.add((*noisy.shape[2:], *strengths[-1].tolist()))
        share = self.shares[(time * 4).long()].reshape(-1, 1, 1, 1)
        return (noisy - share.sqrt() * functional.interpolate(small, scale_factor=2)) / (1 - share).sqrt()


@pytest.mark.parametrize(("height", "width"), [(1, 1), (32, 32), (9, 33), (101, 150)])
def test_tiles_of_the_training_size_cover_any_image(tmp_path, height, width):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    network = Enlarger(process := Process())
    predictor = Restorations(network, process, size=64, corruption=(0.5, 0.25), steps=2)
    (answer,) = predictor.answer([predictor.read(tmp_path / "a.png")])
    assert np.array_equal(pixels_of(answer), pixels.repeat(2, 0).repeat(2, 1))
    assert network.seen == {(64, 64, 0.5, 0.25)}


@torch.no_grad()
def test_a_sample_depends_on_its_seed_and_number_alone():
    network = UNet(8, (1,), 1, ())

    def draw(**keys):
        predictor = Samples(network, Process(), size=8, steps=2, **keys)
        answers = predictor.answer([predictor.read(name) for name in predictor.without_input()])
        return [answer.files[".png"] for answer in answers]

    assert draw(count=3)[:2] == draw(count=2) and len({*draw(count=3), *draw(count=3, seed=1)}) == 6
    with pytest.raises(samestep.SampleError, match="give it no input"):
        Samples(network, Process(), size=8).read(Path("photo.jpg"))
