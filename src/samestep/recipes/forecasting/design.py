"""The plain values that a network is rebuilt from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from samestep.recipes.forecasting.scene import Scene, moving_actors, nearest_tokens
from samestep.recipes.forecasting.versions import OutputForm

DEFAULT_MAX_TOKENS = 256
NetworkName = Literal["simpl", "compact"]
_KEY = "forecasting"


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

    def as_metadata(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        return cls(**metadata[_KEY])

    def tokens_of(self, scene: Scene) -> Scene:
        """The actors and lane pieces that the network is given."""
        return nearest_tokens(moving_actors(scene, self.min_travel), self.max_tokens)
