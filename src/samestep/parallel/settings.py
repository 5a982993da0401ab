"""Settings of what processes share beyond the gradients."""

from typing import Any, Literal

from pydantic import model_validator

from samestep.settings import Patterns, PositiveCount, Settings


class SharedBatchNormSettings(Settings):
    group_size: PositiveCount | Literal["all"] = "all"
    """How many neighbouring ranks share their statistics."""
    match: Patterns = ["*"]
    """Patterns for the layers."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_size(cls, given: Any) -> Any:
        return {} if given is True else {"group_size": given} if isinstance(given, int | str) else given
