"""Loads the image classifier in this folder. It needs torchvision, safetensors, and timm if config.json says so.

Run it to classify files: python load.py IMAGE...
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torchvision import models, transforms


def load(
    folder: str | Path = Path(__file__).parent,
) -> tuple[torch.nn.Module, Callable[[str | Path], torch.Tensor], list[str]]:
    """The network, what turns an image file into its input, and the names of its outputs."""
    config = json.loads(Path(folder, "config.json").read_text("utf-8"))
    if config["library"] == "timm":
        import timm

        net = timm.create_model(config["architecture"], num_classes=config["num_classes"], **config["model_args"])
    else:
        net = models.get_model(config["architecture"], num_classes=config["num_classes"])
    state = net.state_dict()  # it carries a version note, without which torchvision's MNASNet loads nothing
    state.clear()
    state.update(load_file(Path(folder, "model.safetensors")))
    net.load_state_dict(state)
    given = config["preprocessing"]
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(given["mean"], given["std"])])

    def prepare(file: str | Path) -> torch.Tensor:
        with Image.open(file) as image:
            image.draft(None, (max(_sides(given["resize"])),) * 2)  # as in training, a large JPEG is decoded smaller
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            upright = _with_8_bits(upright, getattr(image, "tag_v2", {}).get(258) == (12,))
        upright = upright.convert("RGBA")
        return steps(_fitted(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright), given))

    return net.eval(), prepare, config["label_names"]


def _sides(size: int | list[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else size


def _with_8_bits(image: Image.Image, has_12_bits: bool) -> Image.Image:
    """On the scale that training chose. Pillow's own conversion would turn a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    if image.mode != "F" and peak <= 1.5 * 65535:
        white = 4095 if has_12_bits else 255 if 1 < peak <= 255 else 65535.0
    else:
        bright = np.quantile(values[values > 0], 0.99) if peak > 1 else peak
        white = next((level for level in (1, 255, 65535) if bright <= 1.5 * level), peak)
        white = peak if white > 1 and peak < white / 16 else white
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def _fitted(image: Image.Image, given: dict[str, Any]) -> Image.Image:
    image, fit = image.convert("RGB"), given.get("fit", "crop")
    height, width = _sides(given["resize"])
    if fit == "squash":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if fit == "crop":
        new, old = (width, image.width) if width * image.height > height * image.width else (height, image.height)
        covering = image.resize((image.width * new // old, image.height * new // old), Image.Resampling.BILINEAR)
        return transforms.CenterCrop(given["crop"])(covering)
    scale = min(width / image.width, height / image.height)
    inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    canvas = Image.new("RGB", (width, height), tuple(round(255 * value) for value in given["mean"]))
    canvas.paste(image.resize(inner, Image.Resampling.BILINEAR), ((width - inner[0]) // 2, (height - inner[1]) // 2))
    return canvas


def main(files: list[str]) -> None:
    net, prepare, names = load()
    target = json.loads(Path(__file__).with_name("config.json").read_text("utf-8"))["target"]
    for file in files:
        with torch.no_grad():
            outputs = net(prepare(file)[None])[0]
        if target == "number":
            told = [f"{name}\t{value:.6g}" for name, value in zip(names, outputs, strict=True)]
        elif target == "labels":
            told = [f"{name}\t{p:.4f}" for name, p in zip(names, outputs.sigmoid(), strict=True) if p > 0.5]
        else:
            told = [f"{names[outputs.argmax()]}\t{outputs.softmax(0).max():.4f}"]
        print(file, *told, sep="\t")


if __name__ == "__main__":
    main(sys.argv[1:])
