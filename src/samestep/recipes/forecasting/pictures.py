"""A scene from above, with the focal actor heading to the right."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from samestep.recipes.forecasting import geometry
from samestep.recipes.forecasting.batch import Batch
from samestep.recipes.forecasting.decoder import Forecast

_PIXELS = 512
_OVERSAMPLING = 2  # Pillow draws without antialiasing
_LEAST_SPAN_METRES = 30.0
COLOURS = {
    "lanes": (200, 200, 200),
    "others": (140, 165, 195),
    "history": (20, 70, 170),
    "truth": (0, 150, 70),
    "forecasts": (235, 110, 20),
}


class _Canvas:
    """Takes points in metres, and frames those of `shown`."""

    def __init__(self, shown: np.ndarray) -> None:
        shown = shown[np.isfinite(shown).all(1)]
        self._size = _PIXELS * _OVERSAMPLING
        self._centre = (shown.min(0) + shown.max(0)) / 2
        self._span = max(np.ptp(shown, axis=0).max() * 1.3, _LEAST_SPAN_METRES)
        self._image = Image.new("RGB", (self._size, self._size), "white")
        self._draw = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(12 * _OVERSAMPLING)

    def _pixels(self, points: np.ndarray) -> list[tuple[float, float]]:
        shares = (points[np.isfinite(points).all(1)] - self._centre) / self._span * (1, -1) + 0.5
        return [(x, y) for x, y in (shares.clip(-20, 20) * self._size).tolist()]

    def path(self, points: np.ndarray, kind: str, width: float, dot: float = 0, label: str = "") -> None:
        if not (pixels := self._pixels(points)):
            return
        self._draw.line(pixels, COLOURS[kind], max(round(width * _OVERSAMPLING), 1), joint="curve")
        (x, y), radius = pixels[-1], dot * _OVERSAMPLING
        if dot:
            self._draw.ellipse((x - radius, y - radius, x + radius, y + radius), COLOURS[kind])
        if label:
            self._draw.text((x + radius + 2, y - radius - 2), label, "black", self._font, anchor="lb")

    def finish(self, title: str) -> Image.Image:
        margin, left = 8 * _OVERSAMPLING, 8.0 * _OVERSAMPLING
        self._draw.rectangle((0, 0, self._size, 3.5 * margin), "white")
        self._draw.rectangle((0, self._size - 3.5 * margin, self._size, self._size), "white")
        self._draw.text((margin, margin), title, "black", self._font)
        bottom = self._size - margin
        for kind, colour in COLOURS.items():
            self._draw.text((left, bottom), kind, colour, self._font, anchor="ls")
            left += self._draw.textlength(kind, self._font) + 1.5 * margin
        right, bar = self._size - margin, 10 / self._span * self._size
        self._draw.line((right - bar, bottom, right, bottom), "black", _OVERSAMPLING)
        self._draw.text((right, bottom - 4), "10 m", "black", self._font, anchor="rb")
        return self._image.reduce(_OVERSAMPLING)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def draw_scene(batch: Batch, forecast: Forecast, place: int) -> Image.Image:
    """The batch's scene at `place`: lanes, every actor's history, and the focal actor's truth and forecasts."""
    actors, pieces = batch.actor_scenes == place, batch.lane_scenes == place
    focal, actor_poses = int(batch.scored_actors[place, 0]), _array(batch.actor_poses[actors])

    def seen_from_focal(points: np.ndarray, poses: np.ndarray) -> np.ndarray:
        return geometry.into_frames(geometry.out_of_frames(points, poses), actor_poses[:1])

    travelled = _array(batch.history[actors][..., :2]).cumsum(1)
    histories = seen_from_focal(travelled - travelled[:, -1:], actor_poses)
    middles, vectors = np.split(_array(batch.lanes[pieces][..., :4]), 2, axis=2)
    lane_points = np.concatenate([middles[:, :1] - vectors[:, :1] / 2, middles + vectors / 2], 1)
    truth = _array(batch.future[focal][batch.future_real[focal]])
    modes, probabilities = _array(forecast.positions[focal]), _array(forecast.probabilities[focal])

    canvas = _Canvas(np.concatenate([histories[0], truth, *modes]))
    for line in seen_from_focal(lane_points, _array(batch.lane_poses[pieces])):
        canvas.path(line, "lanes", 1.5)
    for history in histories[1:]:
        canvas.path(history, "others", 1.5, dot=3)
    for mode in np.argsort(probabilities):
        canvas.path(modes[mode], "forecasts", 1.5, dot=3.5, label=f"{probabilities[mode]:.0%}")
    canvas.path(truth, "truth", 2.5, dot=4.5)
    canvas.path(histories[0], "history", 2.5, dot=4.5)
    return canvas.finish(f"scene {batch.scene_ids[place]}")
