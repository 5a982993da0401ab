"""Resizing, scoring, the data set and tiled enlargement."""

import io
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import samestep
from harness import real_data
from samestep.recipes.graph.super_resolution.bicubic import resize
from samestep.recipes.graph.super_resolution.pairs import ImagePairs
from samestep.recipes.graph.super_resolution.scores import psnr_ssim
from samestep.recipes.graph.super_resolution.upscale import Upscale


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save(file, pixels):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)


def as_pixels(tensor):
    return (tensor * 255).round().byte().permute(1, 2, 0).numpy()


def as_batch(pixels):
    return torch.from_numpy(pixels.copy()).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_shrinking_gives_the_public_small_images_exactly(scale):
    set5 = real_data("super-resolution") / "Set5"
    pairs = ImagePairs(set5 / "HR", training=False, scale=scale, crop=scale)
    assert len(pairs) == 5
    for file, sample in zip(pairs.large, pairs, strict=True):
        public = np.asarray(Image.open(set5 / "LR_bicubic" / f"X{scale}" / f"{file.stem}x{scale}.png"))
        assert np.array_equal(as_pixels(sample["lq"]), public)


def test_bicubic_enlargement_has_its_published_scores_on_set5():
    """The published figure comes from resizing the 8-bit Y channel alone. Networks are given 8-bit RGB."""
    published, from_rgb = [], []
    for sample in ImagePairs(real_data("super-resolution") / "Set5" / "HR", training=False):
        size = sample["hq"].shape[1:]
        luma = (16 + as_pixels(sample["hq"]) / 255 @ [[65.481], [128.553], [24.966]]).round()
        enlarged = resize(resize(luma, *sample["lq"].shape[1:]), *size)
        published.append(psnr_ssim(as_batch(enlarged), as_batch(luma)))
        from_rgb.append(psnr_ssim(as_batch(resize(as_pixels(sample["lq"]), *size)), sample["hq"][None]))
    for scores, expected in ((published, (28.42, 0.8104)), (from_rgb, (28.43, 0.8111))):
        psnr, ssim = (np.mean([score[name].item() for score in scores]) for name in ("psnr", "ssim"))
        assert (round(psnr, 2), round(ssim, 4)) == expected


@given(st.integers(20, 60), st.integers(10, 90))
def test_resizing_agrees_with_pillow_away_from_the_edges(before, after):
    image = noise(before, 1, 3) // 2 + 64
    theirs = np.asarray(Image.fromarray(image).resize((1, after), Image.Resampling.BICUBIC))
    edge = 2 * -(-after // before)
    assert np.abs(resize(image, after, 1).astype(int) - theirs)[edge:-edge].max() <= 1


def test_scores_equal_a_plain_calculation():
    first, second = noise(24, 21, 3), noise(24, 21, 3) // 2 + noise(24, 21, 3, seed=1) // 2
    x, y = ((16 + image / 255 @ [65.481, 128.553, 24.966])[4:-4, 4:-4] for image in (first, second))
    line = np.exp(-np.square(np.arange(11) - 5) / 4.5)
    window, values = np.outer(line, line) / line.sum() ** 2, []
    for top, left in np.ndindex(x.shape[0] - 10, x.shape[1] - 10):
        a, b = (plane[top : top + 11, left : left + 11] for plane in (x, y))
        mean_a, mean_b = (window * a).sum(), (window * b).sum()
        spread = (window * ((a - mean_a) ** 2 + (b - mean_b) ** 2)).sum()
        joint = (window * (a - mean_a) * (b - mean_b)).sum()
        brightness = (2 * mean_a * mean_b + 6.5025) / (mean_a**2 + mean_b**2 + 6.5025)
        values.append(brightness * (2 * joint + 58.5225) / (spread + 58.5225))
    scores = psnr_ssim(as_batch(first) + 0.001, as_batch(second))  # the offset is rounded away
    assert scores["ssim"].item() == pytest.approx(np.mean(values), abs=1e-9)
    assert scores["psnr"].item() == pytest.approx(10 * np.log10(255**2 / np.square(x - y).mean()), abs=1e-9)


@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (2, 1, 12, 40)])
def test_tiny_grey_and_perfect_images_have_finite_scores(shape):
    images = torch.rand(shape)
    scores = psnr_ssim(images, images)
    assert scores["psnr"].tolist() == [100, 100] and scores["ssim"].tolist() == pytest.approx([1, 1])
    with pytest.raises(samestep.InputError, match="same `scale`"):
        psnr_ssim(images[..., ::2, ::2], images)


@pytest.mark.parametrize("min_zoom", [1, 0.5])
def test_images_of_any_size_and_kind_give_pairs(tmp_path, min_zoom):
    shapes = {"large": (90, 75, 3), "grey": (41, 50), "narrow": (9, 200, 3), "dot": (1, 1, 3), "clear": (33, 32, 4)}
    for name, shape in shapes.items():
        save(tmp_path / "any" / f"{name}.png", noise(*shape))
    train = ImagePairs(tmp_path, training=True, crop=32, repeat=4, min_zoom=min_zoom)
    assert len(train) == 20
    for sample in train:
        assert sample["hq"].shape == (3, 32, 32)
        # Turning a pair swaps the two passes, which round differently.
        assert np.abs(resize(as_pixels(sample["hq"]), 8, 8).astype(int) - as_pixels(sample["lq"])).max() <= 1
    sizes = {tuple(sample["hq"].shape[1:]) for sample in ImagePairs(tmp_path, training=False)}
    assert sizes == {(88, 72), (40, 48), (8, 200), (4, 4), (32, 32)}


def test_training_sees_all_eight_orientations(tmp_path):
    save(tmp_path / "one.png", noise(8, 8, 3))
    random.seed(0)
    for flip, count in ((True, 8), (False, 1)):
        assert len({s["hq"].numpy().tobytes() for s in ImagePairs(tmp_path, True, crop=8, flip=flip)}) == count


@pytest.mark.parametrize("corruption", [{"blur": (1, 2)}, {"noise": (5, 10)}, {"jpeg": (10, 30)}])
def test_a_corruption_changes_only_the_small_image(tmp_path, corruption):
    save(tmp_path / "one.png", noise(64, 64, 3))
    clean, corrupted = ImagePairs(tmp_path, False)[0], ImagePairs(tmp_path, False, **corruption)[0]
    assert torch.equal(clean["hq"], corrupted["hq"])
    assert 2 < (clean["lq"] - corrupted["lq"]).abs().mean() * 255 < 20


@pytest.fixture
def paired(tmp_path):
    for name, ending, shape in (("a", "", (20, 17)), ("deep/b", "x2", (3, 30)), ("c", "", (8, 8))):
        small = noise(*shape, 3)
        save(tmp_path / "lq" / f"{name}{ending}.bmp", small)
        save(tmp_path / "hq" / f"{name}.png", small.repeat(2, 0).repeat(2, 1))
    return tmp_path


def test_ready_made_pairs_stay_aligned_and_can_be_held_out(paired):
    train, val = (ImagePairs(paired, training, scale=2, crop=16, repeat=9) for training in (True, False))
    for sample in [*train, *val]:
        assert torch.equal(sample["hq"], sample["lq"].repeat_interleave(2, 1).repeat_interleave(2, 2))
    kept, held = (ImagePairs(paired, training, hold_out=True, scale=2).large for training in (True, False))
    assert len(held) == 1 and sorted(kept + held) == sorted(val.large)


def test_faulty_pairs_are_named(paired):
    with pytest.raises(samestep.InputError, match="cannot be zoomed"):
        ImagePairs(paired, True, scale=2, min_zoom=0.5)
    with pytest.raises(samestep.InputError, match="no multiple"):
        ImagePairs(paired, True, scale=2, crop=15)
    save(paired / "lq" / "c.bmp", noise(8, 9, 3))
    with pytest.raises(samestep.SampleError, match=r"c\.bmp: it has 9×8 pixels"):
        list(ImagePairs(paired, False, scale=2))
    (paired / "lq" / "a.bmp").unlink()
    with pytest.raises(samestep.InputError, match=r"a\.png has no image of the same name"):
        ImagePairs(paired, False, scale=2)


@settings(max_examples=25)
@given(st.integers(1, 50), st.integers(1, 50), st.integers(8, 30))
@torch.no_grad()
def test_tiles_equal_the_whole_when_the_margin_covers_what_the_network_sees(height, width, tile):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 27, 7, padding=3), nn.PixelShuffle(3), nn.Sigmoid())
    seen, image = [], noise(height, width, 3)
    whole = as_pixels(network(as_batch(image))[0])
    network.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].shape[2:]))
    (answer,) = Upscale(network, tile, margin=3).answer([image])
    assert np.abs(np.asarray(Image.open(io.BytesIO(answer.files[".png"]))).astype(int) - whole).max() <= 1
    assert answer.record == {"width": 3 * width, "height": 3 * height} and max(seen) <= tile + 8 + 6


@pytest.mark.parametrize("network", [nn.Flatten(), nn.Upsample(scale_factor=1.5), nn.Conv2d(3, 3, 3)])
def test_a_network_that_does_not_enlarge_is_refused(network):
    with pytest.raises(samestep.InputError, match="by a whole factor"):
        Upscale(network).enlarge(noise(6, 6, 3))


def test_tiles_that_disagree_leave_no_seam():
    class Mean(nn.Module):
        def forward(self, tile):
            return tile.mean().expand(1, 3, 4 * tile.shape[2], 4 * tile.shape[3]).clone()

    ramp = np.add.outer(np.arange(64), np.arange(64)).astype(np.uint8)[..., None].repeat(3, 2) * 2
    enlarged = Upscale(Mean(), tile=16, margin=0).enlarge(ramp).astype(int)
    assert np.ptp(enlarged) > 150 and max(np.abs(np.diff(enlarged, axis=axis)).max() for axis in (0, 1)) <= 2
