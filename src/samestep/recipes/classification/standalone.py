"""Loads the image classifier in this folder. It needs torchvision, safetensors, and timm if config.json says so.

Run it to classify files: python load.py IMAGE...
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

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
    geometry = [transforms.Resize(given["resize"]), transforms.CenterCrop(given["crop"])]
    steps = transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(given["mean"], given["std"])])

    def prepare(file: str | Path) -> torch.Tensor:
        with Image.open(file) as image:
            image.draft(None, (given["resize"], given["resize"]))  # as in training, a large JPEG is decoded smaller
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # Pillow's own conversion would turn a 16-bit image white
            upright = upright.convert("I").point(lambda value: value / 257 + 0.5)
        upright = upright.convert("RGBA")
        return steps(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB"))

    return net.eval(), prepare, config["label_names"]


def main(files: list[str]) -> None:
    net, prepare, classes = load()
    for file in files:
        with torch.no_grad():
            probabilities = net(prepare(file)[None])[0].softmax(0)
        print(file, classes[probabilities.argmax()], f"{probabilities.max():.4f}", sep="\t")


if __name__ == "__main__":
    main(sys.argv[1:])
