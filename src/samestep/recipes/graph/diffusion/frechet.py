"""The Fréchet distance between Gaussians fitted to the features of two sets of images (Heusel et al., 2017)."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import samestep
from samestep.recipes.graph.diffusion.features import Inception, PooledFeatures, RandomFeatures
from samestep.recipes.graph.parts import Evaluator

logger = logging.getLogger(__name__)


class Frechet(Evaluator):
    """The Fréchet distance between real and generated images: `fid` with the standard Inception, else `frechet`."""

    def __init__(
        self, features: str = "random", weights: Path | None = None, range: tuple[float, float] = (-1.0, 1.0)
    ) -> None:
        super().__init__()
        if range[0] >= range[1]:
            raise samestep.InputError("give the value of black and then the greater one of white.", key="range")
        self._range = range
        self.features = _feature_network(features, weights).requires_grad_(False).eval()
        self._name = "fid" if isinstance(self.features, Inception) and self.features.is_standard else "frechet"
        if features == "inception" and self._name != "fid":
            logger.warning("%s is not the standard Inception file, so its distance is no FID.", weights)

    def forward(self, real: Tensor, generated: Tensor) -> dict[str, samestep.Sum]:
        totals = {}
        for name, images in {"real": real, "generated": generated}.items():
            vectors = self._vectors(images)
            # With a leading 1, one product holds the count, the sum and the second moments.
            vectors = torch.cat([torch.ones_like(vectors[:, :1]), vectors], 1)
            totals[name] = samestep.Sum(vectors.T @ vectors)
        return totals

    def _vectors(self, images: Tensor) -> Tensor:
        black, white = self._range
        as_saved = ((images.float() - black) / (white - black) * 255).round().clamp(0, 255) / 255
        with torch.autocast(images.device.type, enabled=False):
            return self.features(as_saved.expand(-1, 3, -1, -1)).double()

    def summarize(self, totals: dict[str, Any]) -> dict[str, float]:
        return {self._name: frechet_distance(totals["real"].cpu(), totals["generated"].cpu())}


def _feature_network(name: str, weights: Path | None) -> nn.Module:
    if name == "inception":
        return Inception(weights)
    if name != "random":
        return PooledFeatures(name, weights)
    if weights is not None:
        raise samestep.InputError("random features take none. Set 'features' to the file's network.", key="weights")
    return RandomFeatures()


def frechet_distance(moments: Tensor, other_moments: Tensor) -> float:
    """NaN without two images on each side, or for images that are not finite."""
    if not all(side[0, 0] >= 2 and side.isfinite().all() for side in (moments, other_moments)):
        return math.nan
    (mean, covariance), (other_mean, other_covariance) = _gaussian(moments), _gaussian(other_moments)
    # The trace of √(AB) by way of the symmetric √A·B·√A, which stays real with fewer images than features.
    values, vectors = torch.linalg.eigh(covariance)
    root = vectors * values.clamp(min=0).sqrt()
    shared = torch.linalg.eigvalsh(root.T @ other_covariance @ root).clamp(min=0).sqrt().sum()
    return max(float((mean - other_mean).square().sum() + (covariance + other_covariance).trace() - 2 * shared), 0.0)


def _gaussian(moments: Tensor) -> tuple[Tensor, Tensor]:
    count = moments[0, 0]
    mean = moments[0, 1:] / count
    return mean, (moments[1:, 1:] - count * mean.outer(mean)) / (count - 1)
