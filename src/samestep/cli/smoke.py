"""`samestep train --smoke`: all that a long run will do, a few times each, in a folder that is thrown away."""

import tempfile
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from samestep.cli.train import Arguments, TrainCommand, read_arguments
from samestep.errors import FINISHED

if TYPE_CHECKING:
    from samestep.parallel.world import World


@dataclass(frozen=True)
class SmokeCommand(TrainCommand):
    def work(self, world: "World") -> int:
        from samestep.engine.smoke import Smoke

        Smoke(lambda: self.build_spec(world), world, self.folder).perform()
        return FINISHED

    def record_death(self, verdict: str) -> None:
        """There is no run to tell."""


def smoke_test(arguments: Arguments) -> int:
    command = read_arguments(arguments)
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        arguments = replace(arguments, out=scratch, max_restarts=0)
        return SmokeCommand(command.draft, command.config, arguments).start()
