"""`samestep verify`: a few steps of a task in several ways, which must all give the same result."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from samestep.cli.train import Arguments, read_command
from samestep.cli.trial import as_trial
from samestep.cli.verify_default import DefaultAttempt, DefaultTrials
from samestep.cli.verify_runs import Attempt
from samestep.config.draft import Draft, read_source
from samestep.config.schema import Config
from samestep.errors import FAILED, FINISHED, STOPPED, InputError, RunError, abridge
from samestep.runs.comparison import Comparison, compare
from samestep.runs.saved_run import SavedRun

_UNSEEDED = (
    "Two equal commands differ, so something does not follow from the seed: a private generator made without one, "
    "such as np.random.default_rng(), or the time. Draw from the global generators: torch.rand, np.random.rand, "
    "random.random."
)
_PRIVATE = (
    "A private generator is drawn from: {}. Its numbers depend on which process read what before, and no checkpoint "
    "has it. Draw from the global generators, which samestep seeds for each micro-batch."
)
_OUTSIDE = (
    "State outside state_dict changes in training: {}. Derive it from self.step, or make it a buffer. Or save it with "
    "get_extra_state, and change it only in before_step or after_update, which every process runs."
)
_PER_PROCESS = (
    "Saved state is changed where each process sees only its own micro-batches: {}. Return `sums` or `gather` from the "
    "loss, and make the change in after_update."
)
_UNSORTED = "An unsorted file list: the result follows the order in which a folder is listed{}. Wrap it in sorted()."
_SET_ORDER = (
    "The result follows the order of a set of strings, or their hash(), which is new in every process. Sort it."
)
_NO_SUSPECT = (
    "No private generator or changing attribute was found. Look for code that reads the rank or the process count, and "
    "for state in a closure, a class or another library."
)
_DEFAULT_MODE = (
    "Without bitwise, gradients add up in place and are sent during the backward pass. Look for code that reads or "
    "writes `.grad`, or has a hook on it. Until then, train with bitwise: true."
)
_NOT_PLAIN = (
    "The task trains otherwise than in a plain loop. Look for state that one micro-batch leaves for the next, and try "
    "memory_format=as_built, compile=false and activation_checkpointing=[]. If one of those helps, the fault is "
    "samestep's: please report it."
)


def verify(source: str, overrides: list[str], steps: int, val_samples: int) -> int:
    draft = read_source(source, overrides)
    config = _prepare(draft, read_command(draft).resolved(), steps)
    print(f"Taking {steps} steps in each of four ways with bitwise: true, and in three without.", flush=True)
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        arguments = Arguments(source, [], scratch, 1)
        trials = _Trials(Attempt(draft, config, arguments, val_samples=val_samples), Path(scratch))
        results = {}
        for title, attempt in (
            ("On two processes, with loader workers", trials.on_two),
            ("Stopped and resumed", trials.resumed),
            ("With folders and sets in another order", trials.elsewhere),
        ):
            results[attempt.__name__] = found = attempt()
            details = "".join(f"\n    {line}" for line in [found.logs, *found.weights[:2]] if line)
            print(f"{title}: {'the same bits' if found.is_equal else 'DIFFERENT'}{details}", flush=True)
        causes = trials.causes({name for name, found in results.items() if not found.is_equal})
        if causes:
            print("The default mode and a plain loop: skipped, until the above is mended")
        else:
            causes = _try_default_mode(DefaultAttempt(draft, config, arguments, val_samples=0), Path(scratch))
    print(
        "\n".join(f"Likely cause: {cause}" for cause in causes)
        or "The promises hold for this task, as far as these steps show."
    )
    return FAILED if causes else FINISHED


def _try_default_mode(attempt: DefaultAttempt, scratch: Path) -> list[str]:
    trials, causes = DefaultTrials(attempt, scratch), []
    for title, outcome, cause in (
        ("In the default mode, on one process and on two", trials.on_two(), _DEFAULT_MODE),
        ("Against a plain loop", trials.against_plain_loop(), _NOT_PLAIN),
    ):
        print(f"{title}: {outcome.verdict}" + "".join(f"\n    {line}" for line in outcome.detail.splitlines()))
        causes += [cause] * outcome.differs
    return causes


def _prepare(draft: Draft, config: Config, steps: int) -> Config:
    evaluation = {"every": steps // 2, "weights": config.eval.weights, "batch_size": config.eval.batch_size}
    settings = {"steps": steps, "bitwise": True, "threads": 1, "workers": 0, "eval": evaluation}
    if len(config.micro_batch_sizes) == 1 and config.batch_size > 1:
        settings["micro_batch_size"] = -(-config.batch_size // 2)
        print(f"A batch is one micro-batch, which two processes cannot share. Using {settings['micro_batch_size']}.")
    if config.sharding == "full" or config.shared_batch_norm is not None:
        settings |= {"sharding": "none", "sharding_group": None, "shared_batch_norm": None}
        print("Leaving out sharding and shared batch norm, which are outside the promises.")
    as_trial(draft, settings | ({"device": "cpu"} if Attempt.count_gpus() < 2 else {}))
    return read_command(draft)


class _Trials:
    def __init__(self, attempt: Attempt, scratch: Path) -> None:
        self._attempt, self._scratch = attempt, scratch
        self._run("reference")
        self._suspects = json.loads((scratch / "reference.json").read_text())

    def _run(self, name: str, nproc: int = 1, stop_at: int | None = None, **changes: object) -> Comparison:
        out = str(self._scratch / name)
        arguments = replace(self._attempt.arguments, out=out, nproc=nproc, stop_at=stop_at)
        status, text = replace(self._attempt, arguments=arguments, **changes).run_apart()  # type: ignore[arg-type]
        if status != (STOPPED if stop_at else FINISHED):
            if name == "reference":
                raise (InputError if status == 2 else RunError)(text)
            return Comparison("It failed: " + text.replace("\n", "\n    "), [])
        return Comparison(None, []) if stop_at else compare(SavedRun(str(self._scratch / "reference")), SavedRun(out))

    def on_two(self) -> Comparison:
        return self._run("two", nproc=2, config=self._attempt.config.model_copy(update={"workers": 1}))

    def resumed(self) -> Comparison:
        stopped = self._run("resumed", stop_at=(self._attempt.config.steps or 2) // 2)
        return self._run("resumed") if stopped.is_equal else stopped

    def elsewhere(self) -> Comparison:
        return self._run("elsewhere", reverses_listings=True, in_new_interpreter=True)

    def causes(self, failed: set[str]) -> list[str]:
        if not failed:
            return []
        generators, state, listings = (self._suspects[kind] for kind in ("generators", "state", "listings"))
        causes = [_PRIVATE.format(abridge(generators))] if generators and failed != {"elsewhere"} else []
        if not self._run("again").is_equal:
            return causes or [_UNSEEDED]
        if failed - {"elsewhere"}:
            causes += [(_OUTSIDE if "resumed" in failed else _PER_PROCESS).format(abridge(state))] if state else []
            causes = causes or [_NO_SUSPECT]
        if "elsewhere" in failed:
            # Not by reversing alone: a set that is filled from a listing follows that order too.
            follows_listing = self._run("rehashed", in_new_interpreter=True).is_equal
            causes.append(
                _UNSORTED.format(f", at {abridge(listings, 3)}" if listings else "") if follows_listing else _SET_ORDER
            )
        return causes
