"""SIMPL's loss. Masks stand in for selections, so that no step waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from samestep.recipes.forecasting.batch import Batch
from samestep.recipes.forecasting.decoder import Forecast

_SHARES = {"regression": 0.9, "classification": 0.1, "yaw": 1.0}
_NEAR_METRES = 2.0
_CLEARLY_WORSE_METRES = 0.2
_MARGIN = 0.2


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    """Each value counts 0 times, or at least once. Zero if none counts."""
    return torch.where(counts > 0, values * counts, 0.0).sum() / counts.sum().clamp(min=1)


def forecast_loss(forecast: Forecast, batch: Batch, with_yaw: bool, focal_weight: float = 1.0) -> dict[str, Tensor]:
    """The total as "loss", its parts, and the number of real future steps as "weight"."""
    real, truth = batch.future_real, batch.future.to(forecast.positions.dtype)
    actors = torch.arange(len(real), device=real.device)
    counts = torch.ones_like(truth[:, :1, 0]).index_fill_(0, batch.scored_actors[:, 0], focal_weight)
    steps = real * counts
    last = (real * torch.arange(real.shape[1], device=real.device)).amax(1)
    distances = (forecast.positions.detach()[actors, :, last] - truth[actors, last, None]).norm(dim=-1)
    least, best = distances.min(1)

    errors = F.smooth_l1_loss(forecast.positions[actors, best], truth, reduction="none").sum(-1)
    shortfall = _MARGIN - (forecast.probabilities[actors, best, None] - forecast.probabilities)
    is_near = real.any(1) & (least < _NEAR_METRES)
    ranked = is_near[:, None] & (distances - least[:, None] > _CLEARLY_WORSE_METRES) & (shortfall > 0)
    parts = {"regression": _mean(errors, steps), "classification": _mean(shortfall, ranked * counts)}
    if with_yaw:
        headings = batch.future_headings.to(truth.dtype)
        facing = torch.stack([headings.cos(), headings.sin()], -1)
        cosines = F.cosine_similarity(forecast.velocities[actors, best], facing, dim=-1)
        parts["yaw"] = _mean((1 - cosines) / 2, steps * batch.steers[:, None])
    total = torch.stack([_SHARES[name] * part for name, part in parts.items()]).sum()
    return {"loss": total, **parts, "weight": steps.sum()}
