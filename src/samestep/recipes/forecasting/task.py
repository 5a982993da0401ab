"""The forecasting task."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import samestep
from samestep.recipes.forecasting.batch import Batch, to_city
from samestep.recipes.forecasting.decoder import Forecast
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.loss import forecast_loss
from samestep.recipes.forecasting.metrics import focal_metrics, world_metrics
from samestep.recipes.forecasting.network import Simpl
from samestep.recipes.forecasting.pictures import draw_scene
from samestep.recipes.forecasting.versions import AV2


class Forecasting(samestep.Task):
    def __init__(
        self,
        design: Design,
        *,
        dropout: float = 0.1,
        yaw_loss: bool = False,
        focal_weight: float = 1.0,
        pictures: int = 0,
    ) -> None:
        super().__init__()
        self.net = Simpl(design, dropout)
        self.design, self.yaw_loss, self.focal_weight, self.pictures = design, yaw_loss, focal_weight, pictures

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return forecast_loss(self.net(batch), batch, self.yaw_loss, self.focal_weight)

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        forecast = self.net(batch)
        losses = forecast_loss(forecast, batch, self.yaw_loss, self.focal_weight)
        results: dict[str, Any] = {"loss": samestep.Mean(losses["loss"], losses["weight"])}
        results |= focal_metrics(forecast, batch)
        if self.design.version == AV2.name:
            results |= world_metrics(forecast, batch)
        for place, number in enumerate(batch.numbers):
            if number < self.pictures:
                pixels = torch.from_numpy(np.array(draw_scene(batch, forecast, place)))
                self.log_image(f"scene-{batch.scene_ids[place]}", pixels.permute(2, 0, 1))
        return results

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        return in_city_frame(self.net(batch), batch)


def in_city_frame(forecast: Forecast, batch: Batch) -> list[dict[str, Any]]:
    """For each scene, every actor's forecasts. The focal actor comes first."""
    positions = to_city(forecast.positions, batch.actor_poses).cpu()
    probabilities, scored = forecast.probabilities.cpu(), batch.scored.cpu()
    starts = batch.scored_actors[:, 0].tolist()
    return [
        {
            "scene_id": scene_id,
            "track_ids": batch.track_ids[start:end],
            "scored": scored[start:end],
            "positions": positions[start:end],
            "probabilities": probabilities[start:end],
        }
        for scene_id, start, end in zip(batch.scene_ids, starts, [*starts[1:], len(scored)], strict=True)
    ]
