"""A shallow relative of SIMPL, for a few hundred scenes and a few minutes.

SIMPL's pyramid, and above all the head that its modes share, need far more steps than that: until then the six modes
move as one, or some never win. Here the history goes through two dense layers, and each mode has its own linear head.
"""

import torch
from torch import Tensor, nn

from samestep.recipes.forecasting.decoder import Forecast, Paths
from samestep.recipes.forecasting.encoders import dense_stack
from samestep.recipes.forecasting.versions import MODES, Version

# Motion across an actor's direction is slight, yet it is what announces a turn.
_DISPLACEMENT_GAINS = (1.0, 3.0)
_POSITION_GAINS = (0.1, 1.0)
_OUTPUT_METRES = 10.0


class FlatActorEncoder(nn.Module):
    def __init__(self, version: Version, width: int) -> None:
        super().__init__()
        self.layers = dense_stack(version.history_steps * (version.actor_channels + 2), width, width)

    def forward(self, history: Tensor) -> Tensor:
        moves, steps = history[..., :2], history.shape[1]
        positions = -moves.new_ones(steps, steps).triu(1) @ moves  # cumsum is not deterministic on CUDA
        channels = [moves * moves.new_tensor(_DISPLACEMENT_GAINS), positions * moves.new_tensor(_POSITION_GAINS)]
        return self.layers(torch.cat([*channels, history[..., 2:]], 2).flatten(1))


class LinearDecoder(nn.Module):
    def __init__(self, width: int, paths: Paths) -> None:
        super().__init__()
        self.paths = paths
        self.context = nn.Linear(width, width, bias=False)
        nn.init.zeros_(self.context.weight)  # the scene is noise at first, and comes in as it proves useful
        self.score = nn.Sequential(dense_stack(width, width), nn.Linear(width, MODES))
        self.points = nn.Linear(width, MODES * paths.numbers)

    def forward(self, own: Tensor, fused: Tensor) -> Forecast:
        tokens = own + self.context(fused)
        with torch.autocast(tokens.device.type, enabled=False):
            tokens = tokens.to(self.points.weight.dtype)
            points = self.points(tokens).unflatten(1, (MODES, -1)) * _OUTPUT_METRES
            positions, velocities = self.paths(points)
            return Forecast(positions, velocities, self.score(tokens).softmax(1))
