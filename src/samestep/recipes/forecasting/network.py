"""The networks, and the plain values that they are rebuilt from."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from samestep.recipes.forecasting.batch import Batch
from samestep.recipes.forecasting.compact import FlatActorEncoder, LinearDecoder
from samestep.recipes.forecasting.decoder import Decoder, Forecast, Paths
from samestep.recipes.forecasting.encoders import ActorEncoder, LaneEncoder
from samestep.recipes.forecasting.fusion import Fusion
from samestep.recipes.forecasting.versions import VERSIONS, OutputForm

DEFAULT_MAX_TOKENS = 256
NetworkName = Literal["simpl", "compact"]


@dataclass(frozen=True)
class Design:
    """All that a model file must say for its weights to be used again."""

    version: str
    output: OutputForm
    network: NetworkName = "simpl"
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
        self.decoder = Decoder(width, Paths(design.output, version))

    def forward(self, batch: Batch) -> Forecast:
        dtype = self.decoder.points.weight.dtype
        actors = self.actors(batch.history.to(dtype))
        lanes = self.lanes(batch.lanes.to(dtype)) if len(batch.lanes) else None
        return self.decoder(self.fusion(actors, lanes, batch))


class Compact(nn.Module):
    """SIMPL's lane encoder and fusion, between a shallow actor encoder and a shallow decoder."""

    def __init__(self, design: Design, dropout: float = 0.1) -> None:
        super().__init__()
        version, width = VERSIONS[design.version], design.width
        self.actors = FlatActorEncoder(version.history_steps, version.actor_channels, width)
        self.lanes = LaneEncoder(version.lane_channels, width)
        self.fusion = Fusion(width, design.fusion_layers, dropout)
        self.decoder = LinearDecoder(width, Paths(design.output, version))

    def forward(self, batch: Batch) -> Forecast:
        dtype = self.decoder.points.weight.dtype
        actors = self.actors(batch.history.to(dtype))
        lanes = self.lanes(batch.lanes.to(dtype)) if len(batch.lanes) else None
        return self.decoder(actors, self.fusion(actors, lanes, batch))


NETWORKS = {"simpl": Simpl, "compact": Compact}
