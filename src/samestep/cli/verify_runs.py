"""One of the short runs of `samestep verify`, in processes of its own."""

import json
import multiprocessing
import os
import secrets
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.cli import suspects
from samestep.cli.train import TrainCommand
from samestep.processes import die_with_parent

if TYPE_CHECKING:
    from samestep.engine.run import RunSpec
    from samestep.parallel.world import World


@dataclass(frozen=True)
class Attempt(TrainCommand):
    val_samples: int = field(kw_only=True)
    reverses_listings: bool = False
    in_new_interpreter: bool = False
    """Strings then have other hashes."""

    @staticmethod
    def count_gpus() -> int:
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        import torch

        return torch.cuda.device_count()  # this does not start CUDA, so processes can still be forked

    def run_apart(self) -> tuple[int, str]:
        """The exit status, and the output from its error on."""
        from samestep.cli.job import import_ahead

        import_ahead(self.config.recipe or "")
        log = self.folder.with_suffix(".txt")
        forks = sys.platform == "linux" and not self.in_new_interpreter
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        os.environ["PYTHONHASHSEED"] = str(1 + secrets.randbelow(2**31))
        sys.stdout.flush()
        process = context.Process(target=self._main, args=(log, os.getpid()))
        process.start()
        process.join()
        output = log.read_text(errors="replace")
        return process.exitcode, output[max(output.find("Error: "), 0) :].removeprefix("Error: ").strip()

    def _main(self, log: Path, parent: int) -> None:
        die_with_parent(parent)
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        suspects.watch_listings(reverse=self.reverses_listings)
        status = self.start()
        sys.stdout.flush()
        os._exit(status)

    def perform(self, spec: "RunSpec", world: "World") -> int:
        from torch.utils.data import Subset

        from samestep.data.streams.validation import as_map_style
        from samestep.job import validation_sets

        job, count = spec.job, self.val_samples
        whole = {name: as_map_style(data) for name, data in validation_sets(job).items()}
        val = {
            name: Subset(data, [n * len(data) // count for n in range(count)]) if len(data) > count else data
            for name, data in whole.items()
        }
        before = suspects.survey(job)
        status = super().perform(replace(spec, job=replace(job, val=val or None, test=None, observer=None)), world)
        if world.is_first:
            self.folder.with_suffix(".json").write_text(
                json.dumps(suspects.name_suspects(before, suspects.survey(job)))
            )
        return status
