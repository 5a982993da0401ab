"""SIMPL, or its lane encoder and fusion between the compact actor encoder and decoder."""

from torch import nn

from samestep.recipes.forecasting.batch import Batch
from samestep.recipes.forecasting.compact import FlatActorEncoder, LinearDecoder
from samestep.recipes.forecasting.decoder import Decoder, Forecast, Paths
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.encoders import ActorEncoder, LaneEncoder
from samestep.recipes.forecasting.fusion import Fusion
from samestep.recipes.forecasting.versions import VERSIONS

_ENDS = {"simpl": (ActorEncoder, Decoder), "compact": (FlatActorEncoder, LinearDecoder)}


class Simpl(nn.Module):
    def __init__(self, design: Design, dropout: float = 0.1) -> None:
        super().__init__()
        version, width = VERSIONS[design.version], design.width
        actor_encoder, decoder = _ENDS[design.network]
        self.actors = actor_encoder(version, width)
        self.lanes = LaneEncoder(version.lane_channels, width)
        self.fusion = Fusion(width, design.fusion_layers, dropout)
        self.decoder = decoder(width, Paths(design.output, version))

    def forward(self, batch: Batch) -> Forecast:
        dtype = self.lanes.input.linear.weight.dtype
        actors = self.actors(batch.history.to(dtype))
        lanes = self.lanes(batch.lanes.to(dtype)) if len(batch.lanes) else None
        return self.decoder(actors, self.fusion(actors, lanes, batch))
