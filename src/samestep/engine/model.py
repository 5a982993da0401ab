"""The task as this process holds it: whole or sharded, with its buffers and its average."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from samestep.engine.buffers import Buffers
from samestep.engine.kernels import explain_device_error
from samestep.engine.setup import Setup
from samestep.optim.ema import Ema
from samestep.parallel.batch_norm import SharedStatistics
from samestep.parallel.shards import Shards


@dataclass
class Model:
    setup: Setup
    buffers: Buffers
    ema: Ema | None
    shards: Shards | None
    shared_statistics: SharedStatistics | None

    def __post_init__(self) -> None:
        self.in_lockstep = self.shards is not None or self.shared_statistics is not None
        """Whether there are collectives inside a pass, so that no process may leave one out."""
        self.is_exact = self.setup.config.bitwise and self.shards is None
        """Whether sums follow the fixed tree."""

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run code of the task that uses its parameters."""
        return function(*arguments) if self.shards is None else self.shards.call(self.setup.task, function, *arguments)

    def stand_in(self, parameter: nn.Parameter) -> nn.Parameter:
        """What the optimiser updates for this parameter."""
        return parameter if self.shards is None else self.shards.stand_in(parameter)

    def expect_gradient_factor(self, factor: Tensor | float) -> None:
        """Gradients that leave this process during backward cannot have their weight applied afterwards."""
        for carrier in (self.shards, self.shared_statistics):
            if carrier is not None:
                carrier.gradient_factor = factor

    def hold_failure(self, error: Exception, *, others_wait: bool = False) -> None:
        """After an error inside a pass. In lockstep the others wait inside theirs, and only an exit frees them."""
        error = explain_device_error(error, self.setup.config)
        if self.in_lockstep or others_wait:
            raise error
        self.setup.world.hold_failure(error)
