"""`samestep predict` and `samestep export` for a climate run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import samestep
from samestep.recipes.climate import layout
from samestep.recipes.climate.data import Scaling
from samestep.recipes.climate.network import DeepCam
from samestep.recipes.climate.task import ClimateSegmentation
from samestep.recipes.climate.upstream import to_upstream
from samestep.recipes.common.images import encoded
from samestep.serving import Answer, Exports, Predictor, SavedModel, Traceable

_COLOURS = np.array([(0, 0, 0), (230, 60, 40), (40, 130, 240)], np.uint8)  # by class
_TINT = 0.55


def predictor(model: SavedModel, overlays: bool = True) -> Predictor:
    layout.require("h5py")
    return _Masks(_network(model), Scaling.from_metadata(model.metadata), model.device, overlays)


def exports(model: SavedModel) -> Exports:
    net = _network(model)

    def traceable() -> Traceable:
        example = torch.zeros(2, 2 * layout.SIZE_MULTIPLE, 3 * layout.SIZE_MULTIPLE, len(layout.CHANNELS))
        module = _FromStoredFields(net, Scaling.from_metadata(model.metadata)).eval()
        return Traceable(module, {"fields": example}, {"fields": {0: "batch", 1: "height", 2: "width"}}, ["logits"])

    return Exports(to_upstream(net), traceable)


def _network(model: SavedModel) -> DeepCam:
    net = DeepCam(len(model.metadata["channels"]), model.options["width"], model.options["middle_blocks"])
    ClimateSegmentation(net).load_state_dict(model.weights)
    return net.eval()


class _FromStoredFields(nn.Module):
    """Takes N×H×W×16 values as the files hold them, so that the exported model needs no stats.h5."""

    def __init__(self, net: DeepCam, scaling: Scaling) -> None:
        super().__init__()
        self.net = net
        self.channels = nn.Buffer(torch.tensor(scaling.channels))
        self.low, self.span = nn.Buffer(torch.tensor(scaling.low)), nn.Buffer(torch.tensor(scaling.span))

    def forward(self, fields: Tensor) -> Tensor:
        return self.net(((fields.index_select(3, self.channels) - self.low) / self.span).permute(0, 3, 1, 2))


class _Masks(Predictor):
    writes_files = True

    def __init__(self, net: DeepCam, scaling: Scaling, device: torch.device, overlays: bool) -> None:
        self._net = net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._scaling, self._device, self._with_overlays = scaling, device, overlays

    def find(self, folder: Path) -> list[Path]:
        return [path for path in map(Path, layout.files_in(folder)) if path.name != layout.STATS_FILE]

    def read(self, path: Path) -> np.ndarray:
        with layout.open_file(path) as file:
            fields = np.empty((*layout.usable_size(file), len(self._scaling.channels)), np.float32)
            self._scaling.read(file, fields)
        return fields

    def answer(self, samples: Sequence[np.ndarray]) -> list[Answer]:
        return [self._answer(fields) for fields in samples]

    def _answer(self, fields: np.ndarray) -> Answer:
        logits = self._net(torch.from_numpy(fields).to(self._device)[None].permute(0, 3, 1, 2))[0]
        if not logits.isfinite().all():
            raise samestep.RunError("The network's output is not finite. These weights cannot be used.")
        classes = logits.argmax(0).byte().cpu().numpy()
        mask = Image.fromarray(classes)
        mask.putpalette(_COLOURS.tobytes())
        files = {".png": encoded(mask, "PNG")}
        if self._with_overlays:
            files[".overlay.jpg"] = encoded(_overlay(fields[..., 0], classes), "JPEG", quality=90, subsampling=0)
        shares = np.bincount(classes.ravel(), minlength=len(layout.CLASSES)) / classes.size
        return Answer(dict(zip(layout.CLASSES, shares.round(6).tolist(), strict=True)), files)


def _overlay(field: np.ndarray, classes: np.ndarray) -> Image.Image:
    grey = 255 * (field - field.min())[..., None] / (np.ptp(field) or 1)
    tinted = np.where(classes[..., None] > 0, (1 - _TINT) * grey + _TINT * _COLOURS[classes], grey)
    return Image.fromarray(tinted.round().astype(np.uint8))
