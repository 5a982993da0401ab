"""`samestep predict` and `samestep export` for a forecasting run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

import samestep
from samestep.recipes.common.checkpoints import fresh_optimizer
from samestep.recipes.common.images import encoded
from samestep.recipes.forecasting import av1_map, av2_files
from samestep.recipes.forecasting.batch import Sample, collate, to_device
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.pictures import draw_scene
from samestep.recipes.forecasting.reader import Reader
from samestep.recipes.forecasting.splits import list_split, scene_id
from samestep.recipes.forecasting.submission import Worlds, av1_file, av2_file, import_h5py, worlds_of
from samestep.recipes.forecasting.task import Forecasting, in_city_frame
from samestep.recipes.forecasting.upstream import to_upstream
from samestep.recipes.forecasting.versions import AV1, AV2, VERSIONS
from samestep.serving import Answer, Exports, Predictor, SavedModel

Actors = Literal["focal", "scored", "all"]
_DECIMALS = 3  # of a metre


def predictor(
    model: SavedModel,
    submission: bool = False,
    pictures: bool = False,
    actors: Actors = "focal",
    maps: Path | None = None,
    batch_size: Annotated[int, Field(ge=1)] = 8,
) -> Predictor:
    task = _task(model).to(model.device)
    version, uses_map = VERSIONS[task.design.version], task.design.uses_map
    if submission and actors == "all":
        raise samestep.InputError("A submission holds the focal or the scored actors, and not all. Set actors=scored.")
    av1_map.refuse_unused_maps(maps, version, uses_map)
    cities = {}
    if version == AV2:
        av2_files.import_arrow()
    elif submission:
        import_h5py()
    if version == AV1 and uses_map:
        of_the_run = [Path(folder) for key in ("maps", "data") if (folder := model.options.get(key))]
        if not (cities := av1_map.find_maps(maps, *of_the_run)):
            raise samestep.InputError("The model was trained with Argoverse 1's maps. Name their folder: maps=DIR")
    return _Forecasts(task, Reader(version, uses_map, cities), actors, submission, pictures, batch_size)


def exports(model: SavedModel, layout: Literal["checkpoint"] | None = None) -> Exports:
    """`checkpoint` is the dict that SIMPL's evaluation and visualiser load from a `.tar` file."""
    task = _task(model)
    weights = to_upstream(task.net) if task.design.network == "simpl" else task.net.state_dict()
    if layout is None:
        return Exports(weights)
    if task.design.network != "simpl":
        raise samestep.InputError(f"layout: SIMPL's programs have no network '{task.design.network}'.")
    weights = {name: tensor.contiguous() for name, tensor in weights.items()}
    return Exports({"epoch": 0, "state_dict": weights, "opt_state": fresh_optimizer(len(weights))})


def _task(model: SavedModel) -> Forecasting:
    task = Forecasting(Design.from_metadata(model.metadata))
    task.load_state_dict(model.weights)
    return task.eval()


@dataclass
class _Forecasts(Predictor):
    task: Forecasting
    reader: Reader
    actors: Actors
    submits: bool
    draws: bool
    batch_size: int
    submitted: dict[str, Worlds] = field(default_factory=dict)

    writes_files = True

    def find(self, folder: Path) -> list[Path]:
        if scenarios := sorted(folder.glob("scenario_*.parquet")):
            return scenarios
        split = list_split(folder.name, folder)
        if split.version != self.reader.version:
            title = self.reader.version.title
            raise samestep.InputError(f"The model is for {title}, but {folder} holds {split.version.title}.")
        return [split.tracks_file(index) for index in range(len(split.entries))]

    def read(self, path: Path) -> Sample:
        version, name = self.reader.version, scene_id(path)
        if (path.suffix == ".parquet") != (version == AV2):
            kind = "scenario_<id>.parquet" if version == AV2 else "CSV"
            raise samestep.SampleError(path, f"the model is for {version.title}, whose scenes are {kind} files")
        if self.submits and version == AV1 and not name.isdecimal():
            raise samestep.SampleError(path, "a submission names each scene by its number, as in 42.csv")
        return Sample(0, name, self.task.design.tokens_of(self.reader.read(path)))

    def answer(self, samples: Sequence[Sample]) -> list[Answer]:
        batch = to_device(collate(samples), next(self.task.parameters()).device)
        forecast, answers = self.task.net(batch), []
        for place, scene in enumerate(in_city_frame(forecast, batch)):
            if not (scene["positions"].isfinite().all() and scene["probabilities"].isfinite().all()):
                raise samestep.RunError(f"The forecast for scene {scene['scene_id']} is not finite.")
            files = self._keep(scene)
            if self.draws:
                files[".png"] = encoded(draw_scene(batch, forecast, place), "PNG")
            track = _track(scene, 0)
            (x, y), probability = track["positions"][0][-1], track["probabilities"][0]
            record = {"scene": scene["scene_id"], "track": track["id"], "probability": probability, "x": x, "y": y}
            answers.append(Answer(record, files))
        return answers

    def _keep(self, scene: dict[str, Any]) -> dict[str, bytes]:
        """The chosen actors' forecasts go into the submission, or else into a file of the scene's own."""
        name, scored = scene["scene_id"], scene["scored"].tolist()
        rows = [row for row, is_scored in enumerate(scored) if is_scored or self.actors == "all"]
        rows = rows[:1] if self.actors == "focal" else rows
        if not self.submits:
            return {".json": json.dumps({"scene": name, "tracks": [_track(scene, row) for row in rows]}).encode()}
        if name in self.submitted:
            raise samestep.InputError(f"Two inputs are scene {name}, and a submission holds each scene once.")
        self.submitted[name] = worlds_of(scene, rows)
        return {}

    def final_files(self) -> list[str]:
        return ["submission.h5" if self.reader.version == AV1 else "submission.parquet"] if self.submits else []

    def finish(self) -> dict[str, bytes]:
        encode, scenes = av1_file if self.reader.version == AV1 else av2_file, list(self.submitted.values())
        return {name: encode(scenes) for name in self.final_files() if scenes}


def _track(scene: dict[str, Any], row: int) -> dict[str, Any]:
    """The most probable mode first."""
    probabilities, order = scene["probabilities"][row].double().sort(descending=True, stable=True)
    return {
        "id": scene["track_ids"][row],
        "probabilities": probabilities.numpy().round(6).tolist(),
        "positions": scene["positions"][row, order].numpy().round(_DECIMALS).tolist(),
    }
