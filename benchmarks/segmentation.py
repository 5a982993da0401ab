"""The segmentation recipe beside plain PyTorch, in CPU time on one thread.

    python benchmarks/segmentation.py [ohem] [sample] [full]

`full` takes one step of the full preset at its published crop, and reports its time and memory.
All data is synthetic, in Cityscapes' format and size.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from alternating import compare
from PIL import Image
from torchvision.datasets import Cityscapes
from torchvision.transforms.functional import normalize, to_tensor

from samestep.recipes.common.images import IMAGENET_MEAN, IMAGENET_STD
from samestep.recipes.segmentation import losses
from samestep.recipes.segmentation.recipe import build

TRAIN_IDS = np.full(256, 255, np.uint8)
TRAIN_IDS[:34] = [entry.train_id for entry in Cityscapes.classes[:34]]


def write_cityscapes(root):
    generator = np.random.default_rng(0)
    for split, count in (("train", 2), ("val", 1)):
        for number in range(count):
            ids = generator.integers(0, 34, (16, 32), np.uint8).repeat(64, 0).repeat(64, 1)
            noise = generator.integers(0, 8, (1024, 2048, 3), np.uint8)
            pixels = ids[..., None] * np.array([7, 13, 29], np.uint8) + noise
            for folder, ending, values in (("leftImg8bit", "leftImg8bit", pixels), ("gtFine", "gtFine_labelIds", ids)):
                file = root / folder / split / "city" / f"{number}_{ending}.png"
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(file, compress_level=1)


def sorting_ohem(logits, labels):
    """The published method: a softmax, a sort of every pixel, then cross-entropy on those that are kept."""
    with torch.no_grad():
        ignored = labels == 255
        p = logits.softmax(1).gather(1, labels.masked_fill(ignored, 0)[:, None])[:, 0].masked_fill(ignored, 1)
        limit = max(0.7, p.flatten().sort().values[labels.numel() // 16])
    return F.cross_entropy(logits, labels.masked_fill(p > limit, 255), ignore_index=255)


def selecting_ohem(logits, labels):
    each = losses.pixel_losses(logits, labels)
    return losses.mean_over(each, losses.hard_pixels(each, labels, 0.7, labels.numel() // 16))


def ohem(data, rounds):
    labels = torch.randint(19, (2, 769, 769))
    logits = (torch.randn(2, 19, 769, 769) + 7 * F.one_hot(labels, 19).movedim(-1, 1)).contiguous().requires_grad_()
    labels[:, :77] = 255
    torch.testing.assert_close(selecting_ohem(logits, labels), sorting_ohem(logits, labels), rtol=1e-4, atol=0)
    compare(
        "OHEM loss, 2×19×769×769", lambda: sorting_ohem(logits, labels), lambda: selecting_ohem(logits, labels), rounds
    )
    compare(
        "The same with its gradient",
        lambda: torch.autograd.grad(sorting_ohem(logits, labels), logits),
        lambda: torch.autograd.grad(selecting_ohem(logits, labels), logits),
        rounds,
    )


def plain_sample(source, index, crop):
    """The published order: flip, resize and normalise the whole image, pad, and only then crop."""
    image = Image.open(source.files[index]).convert("RGB")
    mask = Image.fromarray(TRAIN_IDS[np.array(Image.open(source.masks[index]))])
    if random.random() < 0.5:
        image, mask = (part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for part in (image, mask))
    scale = 2 ** random.uniform(-1, 1)
    width, height = (round(side * scale) for side in image.size)
    pixels = normalize(to_tensor(image.resize((width, height), Image.Resampling.LANCZOS)), IMAGENET_MEAN, IMAGENET_STD)
    labels = torch.from_numpy(np.array(mask.resize((width, height), Image.Resampling.NEAREST)))
    padding = (0, max(crop - width, 0), 0, max(crop - height, 0))
    pixels, labels = F.pad(pixels, padding), F.pad(labels, padding, value=255)
    top, left = (random.randint(0, side - crop) for side in labels.shape)
    return pixels[:, top : top + crop, left : left + crop], labels[top : top + crop, left : left + crop].long()


def sample(data, rounds):
    job = build(data, size=1)

    def plain():
        for seed in range(4):  # both draw the flip and then the scale, so they meet the same ones
            random.seed(seed)
            torch.utils.data.default_collate([plain_sample(job.train.source, seed % 2, 769)])

    def ours():
        for seed in range(4):
            random.seed(seed)
            batch = job.collate([job.train[seed % 2]])
            job.task.normalize(batch["image"], batch["extent"]), batch["label"].long()

    compare("Four 1024×2048 files to normalised 769×769 crops", plain, ours, rounds)


def full(data):
    command = [sys.executable, "-m", "samestep", "train", "segmentation", f"options.data={data}", "batch_size=2"]
    command += ["steps=1", "workers=0", "threads=1", "device=cpu", "--out", str(data / "full")]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit("The full preset failed.")
    print(
        f"\nThe full preset, one step on 2×3×769×769 and evaluation of one 1024×2048 image: "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU time, {usage.ru_maxrss / 2**20:.1f} GiB at the peak."
    )


def main():
    comparisons = {"ohem": ohem, "sample": sample}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(comparisons))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*comparisons, "full"}:
        parser.error(f"there is no part '{min(unknown)}'")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_cityscapes(Path(folder))
        chosen = [function for name, function in comparisons.items() if name in arguments.parts]
        if chosen:
            print("| Work | Plain PyTorch | samestep | Speed-up |\n|---|---|---|---|")
        for function in chosen:
            function(Path(folder), arguments.rounds)
        if "full" in arguments.parts:
            full(Path(folder))


if __name__ == "__main__":
    main()
