"""Argoverse's metrics, computed on the device for a whole batch."""

import torch
from torch import Tensor

import samestep
from samestep.recipes.forecasting.batch import Batch, to_city
from samestep.recipes.forecasting.decoder import Forecast

_MISS_METRES = 2.0
_COLLISION_METRES = 1.0


def focal_metrics(forecast: Forecast, batch: Batch) -> dict[str, Tensor]:
    """One value a scene. Each is that of the mode that ends nearest to the truth, also the mean distance."""
    focal = batch.scored_actors[:, 0]
    scenes = torch.arange(len(focal), device=focal.device)
    distances = (forecast.positions[focal].double() - batch.future[focal, None]).norm(dim=-1)
    probabilities, order = forecast.probabilities[focal].double().sort(dim=1, descending=True, stable=True)
    distances = distances[scenes[:, None], order]
    metrics = {}
    for suffix, kept in (("1", 1), ("k", order.shape[1])):
        final, best = distances[:, :kept, -1].min(1)
        probability = probabilities[scenes, best] / probabilities[:, :kept].sum(1)
        metrics[f"minade_{suffix}"] = distances[scenes, best].mean(1)
        metrics[f"minfde_{suffix}"] = final
        metrics[f"mr_{suffix}"] = (final > _MISS_METRES).double()
        metrics[f"brier_fde_{suffix}"] = final + (1 - probability) ** 2
    return metrics


def world_probabilities(forecast: Forecast, rows: Tensor) -> Tensor:
    """(B, modes). World k is mode k of a scene's actors in `rows`, and its probability the mean of theirs."""
    summed = (forecast.probabilities[rows].double() * (rows >= 0)[..., None]).sum(1)
    return summed / summed.sum(1, keepdim=True)


def world_metrics(forecast: Forecast, batch: Batch) -> dict[str, Tensor | samestep.Mean]:
    """Over the focal and scored actors, in the world whose mean final distance is least."""
    rows = batch.scored_actors
    counted = (rows >= 0) & batch.future_real[rows].all(-1)
    scenes, actors = torch.arange(len(rows), device=rows.device), counted.sum(1)
    distances = (forecast.positions[rows].double() - batch.future[rows][:, :, None]).norm(dim=-1)
    distances = distances * counted[:, :, None, None]  # (B, actors, modes, T)
    final, best = (distances[..., -1].sum(1) / actors[:, None]).min(1)
    distances = distances[scenes, :, best]

    paths = to_city(forecast.positions[rows, best[:, None]].flatten(0, 1), batch.actor_poses[rows.flatten()])
    paths = paths.unflatten(0, (len(rows), -1))
    gaps = (paths[:, :, None] - paths[:, None]).norm(dim=-1).amin(-1)
    others = counted[:, None] & ~torch.eye(rows.shape[1], dtype=torch.bool, device=rows.device)
    return {
        "world_minade": distances.mean(-1).sum(1) / actors,
        "world_minfde": final,
        "world_brier_fde": final + (1 - world_probabilities(forecast, rows)[scenes, best]) ** 2,
        "actor_mr": samestep.Mean(distances[..., -1] > _MISS_METRES, counted),
        "actor_cr": samestep.Mean(((gaps < _COLLISION_METRES) & others).any(-1), counted),
    }
