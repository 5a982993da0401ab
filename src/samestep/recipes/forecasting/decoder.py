"""From an actor's token to six futures and their probabilities."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.recipes.forecasting.encoders import dense_stack
from samestep.recipes.forecasting.versions import MODES, STEP_SECONDS, OutputForm, Version


class Forecast(NamedTuple):
    """For A actors, each in its own frame."""

    positions: Tensor
    """(A, modes, T, 2)"""
    velocities: Tensor
    probabilities: Tensor
    """(A, modes)"""


def make_bases(output: OutputForm, degree: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrices (steps, points) that turn the head's points into positions and into velocities."""
    if output == "raw":
        return np.eye(steps), np.asarray(np.gradient(np.eye(steps), STEP_SECONDS, axis=0))
    tau, powers = np.linspace(0, 1, steps)[:, None], np.arange(degree + 1)
    values = tau**powers
    # The curve runs from the first future step to the last, which is one interval fewer than there are steps.
    slopes = powers * tau ** np.maximum(powers - 1, 0) / (STEP_SECONDS * (steps - 1))
    if output == "monomial":
        return values, slopes
    # Column i holds the i-th Bernstein polynomial's coefficients.
    bernstein = np.array([[(-1) ** (k + i) * math.comb(degree, k) * math.comb(k, i) for i in powers] for k in powers])
    return values @ bernstein, slopes @ bernstein


class Paths(nn.Module):
    """From a head's numbers (A, modes, numbers) to positions and velocities."""

    bases: Tensor

    def __init__(self, output: OutputForm, version: Version) -> None:
        super().__init__()
        bases = np.stack(make_bases(output, version.degree, version.future_steps))
        self.register_buffer("bases", torch.from_numpy(bases), persistent=False)
        self.numbers = 2 * bases.shape[2]

    def forward(self, numbers: Tensor) -> tuple[Tensor, ...]:
        return torch.einsum("ctp,akpx->caktx", self.bases.to(numbers.dtype), numbers.unflatten(2, (-1, 2))).unbind()


class Decoder(nn.Module):
    def __init__(self, width: int, paths: Paths) -> None:
        super().__init__()
        self.paths = paths
        self.modes = dense_stack(width, width * MODES // 2, width * MODES)
        self.score_hidden = dense_stack(width, width, width)
        self.score = nn.Linear(width, 1)
        self.points_hidden = dense_stack(width, width, width)
        self.points = nn.Linear(width, paths.numbers)

    def forward(self, own: Tensor, fused: Tensor) -> Forecast:
        """From the actors' tokens before and after the fusion. SIMPL reads only the second."""
        modes = self.modes(fused).unflatten(1, (MODES, -1))
        for_score, for_points = self.score_hidden(modes), self.points_hidden(modes)
        # In bfloat16, positions 64 m ahead would lie half a metre apart.
        with torch.autocast(fused.device.type, enabled=False):
            dtype = self.points.weight.dtype
            positions, velocities = self.paths(self.points(for_points.to(dtype)))
            return Forecast(positions, velocities, self.score(for_score.to(dtype)).squeeze(2).softmax(1))
