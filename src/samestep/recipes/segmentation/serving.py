"""A trained segmentation network, for `samestep predict` and `samestep export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

import samestep
from samestep.recipes.common.images import encoded, list_images, open_rgb
from samestep.recipes.segmentation.architecture import choose_architecture
from samestep.recipes.segmentation.labelling import colours_of
from samestep.recipes.segmentation.network import AutoDeepLab
from samestep.recipes.segmentation.overlays import PALETTE, tinted
from samestep.recipes.segmentation.recipe import Positive, make_network
from samestep.recipes.segmentation.task import Objective, Scoring, Segment
from samestep.recipes.segmentation.tiles import in_tiles
from samestep.recipes.segmentation.upstream import to_upstream
from samestep.serving import Answer, Exports, Predictor, SavedModel, Traceable


def _restore(model: SavedModel, scales: Sequence[float] | None = None, flip: bool | None = None) -> Segment:
    options, known = model.options, model.metadata  # the architecture's files may be gone
    architecture = None
    if not options.get("backbone"):
        architecture = choose_architecture(options["variant"], known["network_path"], known["genotype"])
    flip = options["eval_flip"] if flip is None else flip
    scoring = Scoring(known["classes"], scales=scales or options["eval_scales"], flip=flip)
    task = Segment(make_network(options, architecture, len(known["classes"])), Objective(), scoring)
    task.load_state_dict(model.weights)
    return task.to(model.device).eval()


class Masks(Predictor):
    """Each pixel's class as the index in a PNG's palette, which the recipe also reads as a mask."""

    writes_files = True

    def __init__(self, task: Segment, model: SavedModel, with_overlays: bool, tile: int | None) -> None:
        self._task, self._device, self._with_overlays, self._tile = task, model.device, with_overlays, tile
        self._palette = PALETTE.clone()
        if palette := model.options.get("palette"):
            for label, name in enumerate(task.scoring.classes):
                self._palette[label] = torch.tensor(list(colours_of(palette, name)[0].to_bytes(3)))

    def find(self, folder: Path) -> Sequence[Path]:
        return list_images(folder)

    def read(self, path: Path) -> Tensor:
        return torch.from_numpy(np.array(open_rgb(path))).movedim(-1, 0)

    def answer(self, samples: Sequence[Tensor]) -> Sequence[Answer]:
        return list(map(self._answer_one, samples))

    def _classes(self, image: Tensor) -> Tensor:
        return self._task.predict(image[None].to(self._device))[0].byte().cpu()

    def _answer_one(self, image: Tensor) -> Answer:
        labels = in_tiles(self._classes, image, self._tile, min(self._task.scoring.scales))
        mask = Image.fromarray(labels.numpy())
        mask.putpalette(self._palette.round().byte().flatten().tolist())
        files = {".png": encoded(mask, "PNG")}
        if self._with_overlays:
            strips = zip(image.split(256, -2), labels.split(256), strict=True)  # as floats, the whole may be too large
            picture = Image.fromarray(
                torch.cat([tinted(*strip, self._palette).movedim(0, -1) for strip in strips]).numpy()
            )
            files[".overlay.jpg"] = encoded(picture, "JPEG", quality=90)
        classes = self._task.scoring.classes
        counts = zip(classes, labels.flatten().bincount(minlength=len(classes)).tolist(), strict=True)
        return Answer({f"share/{name}": round(count / labels.numel(), 6) for name, count in counts}, files)


def predictor(
    model: SavedModel,
    scales: Annotated[list[Positive], Field(min_length=1)] | None = None,
    flip: bool | None = None,
    overlays: bool = True,
    tile: Annotated[int, Field(ge=32)] | None = None,
) -> Predictor:
    """Scales and mirroring are those of the run's evaluation unless they are given."""
    return Masks(_restore(model, scales, flip), model, overlays, tile)


def exports(model: SavedModel, layout: Literal["upstream", "checkpoint"] | None = None) -> Exports:
    """Upstream's distributed evaluation loads the bare weights, and its other one a `checkpoint` round them."""
    net = _restore(model).net

    def traceable() -> Traceable:
        example = torch.zeros(2, 3, 129, 161, device=model.device)
        return Traceable(net, {"images": example}, {"images": {0: "batch", 2: "height", 3: "width"}}, ["logits"])

    weights: dict[str, Any] = net.state_dict()
    if layout is not None:
        if not isinstance(net, AutoDeepLab) or model.options["variant"] != "upstream":
            raise samestep.InputError("layout: upstream's programs do not have the official variant, or a backbone.")
        weights = to_upstream(net)
    if layout == "checkpoint":
        weights = {"epoch": 0, "state_dict": {f"module.{name}": value for name, value in weights.items()}}
    return Exports(weights, traceable)
