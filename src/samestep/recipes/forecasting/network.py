"""SIMPL, and the plain values that it is rebuilt from."""

from dataclasses import dataclass

from torch import nn

from samestep.recipes.forecasting.batch import Batch
from samestep.recipes.forecasting.decoder import Decoder, Forecast
from samestep.recipes.forecasting.encoders import ActorEncoder, LaneEncoder
from samestep.recipes.forecasting.fusion import Fusion
from samestep.recipes.forecasting.versions import VERSIONS, OutputForm

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True)
class Design:
    """All that a model file must say for its weights to be used again."""

    version: str
    output: OutputForm
    output_scale: float = 1.0
    width: int = 128
    fusion_layers: int = 4
    uses_map: bool = True
    max_tokens: int = DEFAULT_MAX_TOKENS
    min_travel: float = 0.0


class Simpl(nn.Module):
    def __init__(self, design: Design, dropout: float = 0.1) -> None:
        super().__init__()
        version, width = VERSIONS[design.version], design.width
        self.actors = ActorEncoder(version.actor_channels, width, version.actor_stages)
        self.lanes = LaneEncoder(version.lane_channels, width)
        self.fusion = Fusion(width, design.fusion_layers, dropout)
        self.decoder = Decoder(width, design.output, version.degree, version.future_steps, design.output_scale)

    def forward(self, batch: Batch) -> Forecast:
        dtype = self.decoder.points.weight.dtype
        actors = self.actors(batch.history.to(dtype))
        lanes = self.lanes(batch.lanes.to(dtype)) if len(batch.lanes) else None
        return self.decoder(self.fusion(actors, lanes, batch))
