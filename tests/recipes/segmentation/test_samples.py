import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import normalize

from samestep.recipes.segmentation.samples import Augmentation, resized_window


@pytest.mark.parametrize("size", [(47, 61), (20, 32), (80, 128)])
def test_a_window_equals_resizing_the_whole_and_cropping(size):
    generator = np.random.default_rng(0)
    image = Image.fromarray(generator.integers(0, 256, (40, 64, 3), np.uint8))
    labels = generator.integers(0, 19, (40, 64), np.uint8)
    part, part_labels = resized_window(image, labels, size, (3, 7), (size[0] - 3, 20))
    whole = np.array(image.resize(size[::-1], Image.Resampling.LANCZOS), int)
    nearest = torch.nn.functional.interpolate(torch.tensor(labels)[None, None], size, mode="nearest-exact")[0, 0]
    assert np.abs(np.array(part) - whole[3:, 7:27]).max() <= 2
    assert np.array_equal(part_labels, nearest[3:, 7:27])


def test_labels_stay_on_their_pixels_and_padding_is_zero_and_ignored(folders, tiny_job):
    job = tiny_job(folders, crop_size=(44, 60))
    random.seed(0)
    batch = job.collate([job.train[n % 4] for n in range(24)])
    labelled = batch["label"] != 255
    from_colour = (batch["image"][:, 1] / 50).round()
    assert ((from_colour == batch["label"]) | ~labelled).float().mean((1, 2)).min() > 0.8
    assert labelled.all((1, 2)).any() and not labelled.all()
    assert torch.equal(labelled.sum((1, 2)), batch["extent"].prod(1)) and labelled[:, 0, 0].all()
    expected = normalize(batch["image"] / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)) * labelled[:, None]
    torch.testing.assert_close(job.task.normalize(batch["image"], batch["extent"]), expected)


def draws(count=300, **settings):
    settings = {
        "crop": (40, 80),
        "scale_range": (1, 1),
        "base_size": None,
        "flip": False,
        "blur": 0,
        "jitter": 0,
    } | settings
    labels = np.tile(np.arange(40, dtype=np.uint8), (20, 1))
    image = Image.fromarray(np.stack([labels % 2 * 200] * 3, -1))
    random.seed(0)
    return [Augmentation(**settings)(image, labels) for _ in range(count)]


@pytest.mark.parametrize(("base_size", "ends", "median"), [(None, (10, 40), 20), (16, (8, 32), 20)])
def test_scales_are_log_uniform_or_uniform_about_a_base_size(base_size, ends, median):
    heights = [sample["extent"][0] for sample in draws(scale_range=(0.5, 2), base_size=base_size)]
    assert (min(heights), max(heights)) == ends and np.median(heights) == pytest.approx(median, abs=2)


def test_crops_and_flips_cover_every_case():
    assert {sample["label"][0, 0] for sample in draws(crop=(20, 30))} == set(range(11))
    assert np.mean([sample["label"][0, 0] == 39 for sample in draws(flip=True)]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("effect", [{"blur": 1}, {"jitter": 0.5}])
def test_blur_and_jitter_change_only_the_image(effect):
    plain, changed = draws(1)[0], draws(10, **effect)
    assert all(np.array_equal(sample["label"], plain["label"]) for sample in changed)
    assert sum(not np.array_equal(sample["image"], plain["image"]) for sample in changed) > 6


def test_validation_images_stay_whole_or_are_cropped_at_the_centre(folders, tiny_job):
    whole, cropped = (tiny_job(folders, eval_crop=crop, crop_size=40).val[0] for crop in (False, True))
    assert np.array_equal(whole["image"], Image.open(folders / "val/0.png"))
    assert all(np.array_equal(cropped[key], whole[key][:, 4:44]) for key in ("image", "label"))
