"""A trained classifier, for `samestep predict` and `samestep export`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import numpy as np
import safetensors.torch
import torch
from pydantic import Field

import samestep
from samestep.recipes.classification.data import Geometry, sides
from samestep.recipes.classification.networks import REFERENCES, Network, make_network
from samestep.recipes.classification.other_targets import Labeller, Regressor
from samestep.recipes.classification.recipe import make_task
from samestep.recipes.classification.task import Classifier, rounded
from samestep.recipes.common.images import list_images
from samestep.serving import Answer, Exports, Predictor, SavedModel, Traceable

Count = Annotated[int, Field(ge=1)]


def _restore(model: SavedModel) -> tuple[Network, Classifier]:
    classes = model.metadata["classes"]
    network = make_network(model.metadata["model"], len(classes), model.metadata["preprocessing"]["crop"])
    task = make_task(network, model.metadata)
    task.load_state_dict(model.weights)
    return network, task.to(model.device).eval()


class Classes(Predictor):
    """The likeliest classes of each image, its labels or its numbers. It is fitted to the network as in validation."""

    def __init__(self, model: SavedModel, top: int, batch_size: int, threshold: float) -> None:
        self.batch_size = batch_size
        self._task, self._device = _restore(model)[1], model.device
        self._top, self._threshold = min(top, len(self._task.classes)), threshold
        self._geometry = Geometry.from_description(model.metadata["preprocessing"])

    def find(self, folder: Path) -> Sequence[Path]:
        return list_images(folder)

    def read(self, path: Path) -> np.ndarray:
        return self._geometry.central(str(path))

    def answer(self, samples: Sequence[np.ndarray]) -> Sequence[Answer]:
        task = self._task
        answers = task.predict(torch.from_numpy(np.stack(samples)).to(self._device)).cpu()
        if isinstance(task, Labeller):
            return [Answer(task.record(answer, self._threshold)) for answer in answers]
        if isinstance(task, Regressor):
            return [Answer(task.record(answer)) for answer in answers]
        best = answers.topk(self._top)
        return list(map(self._ranking, best.indices.tolist(), best.values.tolist()))

    def _ranking(self, labels: list[int], probabilities: list[float]) -> Answer:
        record: dict[str, Any] = {}
        for place, (label, probability) in enumerate(zip(labels, probabilities, strict=True), start=1):
            ending = f"_{place}" if place > 1 else ""
            record[f"class{ending}"] = self._task.classes[label]
            record[f"probability{ending}"] = rounded(probability)
        return Answer(record)


def predictor(
    model: SavedModel, top: Count = 5, batch_size: Count = 32, threshold: Annotated[float, Field(ge=0, le=1)] = 0.5
) -> Predictor:
    target = model.metadata.get("target", "class")
    for name, is_given, own in (("top", top != 5, "class"), ("threshold", threshold != 0.5, "labels")):
        if is_given and target != own:
            raise samestep.InputError(f"{name}: this is for the target {own}, and the run's is {target}. Leave it out.")
    return Classes(model, top, batch_size, threshold)


def exports(model: SavedModel, keys: Literal["library", "sagemaker"] = "library") -> Exports:
    network, task = _restore(model)
    net, size = network.module, sides(model.metadata["preprocessing"]["crop"])
    if isinstance(task, Regressor):
        task.scale_head()

    def traceable() -> Traceable:
        example = torch.zeros(2, 3, *size, device=model.device)
        return Traceable(
            net, {"images": example}, {"images": {0: "batch"}}, ["values" if isinstance(task, Regressor) else "logits"]
        )

    def folder() -> dict[str, bytes]:
        weights = {key: value.cpu().clone() for key, value in net.state_dict().items()}
        return {
            "config.json": json.dumps(_description(network, model.metadata), indent=2).encode() + b"\n",
            "model.safetensors": safetensors.torch.save(weights, {"format": "pt"}),
            "load.py": Path(__file__).with_name("standalone.py").read_bytes(),
        }

    state = net.state_dict()
    if keys == "library":
        return Exports(state, traceable, folder)
    if network.card:
        raise samestep.InputError(f"keys=sagemaker is for {', '.join(REFERENCES)}, not for '{network.name}'.")
    for key in [key for key in state if key.startswith("classifier.1.")]:  # the example has no dropout before it
        state[key.replace(".1.", ".")] = state.pop(key)
    return Exports(state, _refuse_other_keys, _refuse_other_keys)


def _refuse_other_keys() -> NoReturn:
    raise samestep.InputError("keys=sagemaker is for the formats safetensors and pth. Leave it out.")


def _description(network: Network, metadata: dict[str, Any]) -> dict[str, Any]:
    """In the form of timm's own config.json, so that it can load the folder."""
    given = metadata["preprocessing"]
    description = {
        "library": "timm" if network.card else "torchvision",
        "architecture": network.name.partition(".")[0] if network.card else REFERENCES[network.name].architecture,
        "num_classes": len(metadata["classes"]),
        "label_names": metadata["classes"],
        "target": metadata.get("target", "class"),
        "preprocessing": given,
    }
    if not network.card:
        return description
    pairs = list(zip(sides(given["crop"]), sides(given["resize"]), strict=True))
    share = min(crop / resize for crop, resize in pairs)
    if any(crop / share < resize for crop, resize in pairs):  # timm rounds down
        share = math.nextafter(share, 0)
    mode = {"crop": "center", "squash": "squash", "pad": "border"}[given.get("fit", "crop")]
    card = {key: given[key] for key in ("interpolation", "mean", "std")}
    card |= {"input_size": [3, *sides(given["crop"])], "crop_pct": share, "crop_mode": mode}
    card |= {key: getattr(network.card, key) for key in ("fixed_input_size", "first_conv", "classifier")}
    return description | {"model_args": network.arguments, "pretrained_cfg": card}
