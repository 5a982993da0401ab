"""`--pdb` and `--detect-anomaly`: a micro-batch's pass once more, up to a place in the user's own code."""

import contextlib
import functools
import itertools
import math
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samestep.engine.diagnosis.findings import Part
from samestep.engine.diagnosis.non_finite import float_tensors
from samestep.engine.diagnosis.passes import Passes
from samestep.engine.rehearsal import Rehearsal
from samestep.errors import RunError
from samestep.parallel.world import raised_everywhere, with_marks_of

_OURS = Path(__file__).parents[2]


@functools.cache
def _is_users(file: str) -> bool:
    """A recipe counts, and so does any library but PyTorch."""
    path = Path(file)
    if path.is_relative_to(_OURS):
        return path.is_relative_to(_OURS / "recipes")
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return not (is_standard or file.startswith("<") or path.is_relative_to(Path(torch.__file__).parent))


def debug(passes: Passes, part: Part) -> None:
    """A collective. The debugger stops at the first line of the loss, or of `encode`."""

    def wait_for_users_code(frame: FrameType, event: str, arg: Any) -> Any:
        if not _is_users(frame.f_code.co_filename):
            return None
        passes.world.watchdog.debugger().set_trace(frame)
        return frame.f_trace

    @contextlib.contextmanager
    def stopping() -> Iterator[None]:
        earlier = sys.gettrace()
        sys.settrace(wait_for_users_code)
        try:
            yield
        finally:
            sys.settrace(earlier)

    passes.one(part.position, around=stopping)


def _gravity(values: Any) -> int:
    """0 if all are finite, 1 for an infinity, 2 for NaN."""
    tensors = [tensor.detach() for tensor in float_tensors(values)]
    numbers = [value for value in (values if isinstance(values, tuple) else ()) if isinstance(value, float)]
    if all(map(math.isfinite, numbers)) and all(tensor.isfinite().all() for tensor in tensors):
        return 0
    return 2 if any(map(math.isnan, numbers)) or any(tensor.isnan().any() for tensor in tensors) else 1


class _ForwardAnomalies(TorchFunctionMode):
    """Autograd would name the last operation that a NaN has passed through. This names the first."""

    def __init__(self, passes: Passes, *, takes_any: bool, debugs: bool) -> None:
        """With `takes_any`, a NaN that came with the batch counts too."""
        super().__init__()
        self._passes, self._takes_any, self._debugs = passes, takes_any, debugs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        before = _gravity((*args, *kwargs.values()))
        result = function(*args, **kwargs)
        after = 0 if "empty" in name or name.startswith("__get") else _gravity(result)
        if after > before or (after == 2 and self._takes_any):
            called = itertools.takewhile(_is_inside_pass, traceback.walk_stack(sys._getframe()))
            frames = [(frame, line) for frame, line in called if _is_users(frame.f_code.co_filename)]
            if frames:
                text = f"{name}() gives {'NaN' if after == 2 else 'an infinite value'}, here:\n"
                text += "".join(traceback.StackSummary.extract(reversed(frames)).format()).rstrip()
                if self._debugs:
                    print(text, flush=True)
                    (debugger := self._passes.world.watchdog.debugger()).reset()
                    debugger.interaction(frames[0][0], None)
                raise RunError(text)
        return result


def _is_inside_pass(place: tuple[FrameType, int]) -> bool:
    return place[0].f_globals.get("__name__") != Passes.__module__


def detect_anomaly(passes: Passes, part: Part, *, debugs: bool) -> None:
    """A collective. It raises at the first operation that is not finite, forward or backward, if there is one."""
    around: Any = contextlib.nullcontext
    if not math.isfinite(part.measured.loss):
        takes_any = any(math.isnan(part.inputs[row]) for row in part.unusual)
        around = functools.partial(_ForwardAnomalies, passes, takes_any=takes_any, debugs=debugs)
    is_in_loss = passes.is_whole_batch and not (part.fault and part.fault.is_forward)
    with warnings.catch_warnings(record=True) as told, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        try:
            passes.whole(around=around) if is_in_loss else passes.one(part.position, around=around)
        except Exception as error:
            if not raised_everywhere(error) or "returned nan values" not in str(error):
                raise
            failure = error
        else:
            return
    places = [str(each.message) for each in told if "Traceback of forward call" in str(each.message)]
    place = next(filter(None, passes.world.gather(places and _users_lines(places[0]))), "")
    text = f"{str(failure).splitlines()[0]} Its forward call was here:\n{place}"
    if debugs:
        if passes.world.is_first:
            print(text, flush=True)
        debug(passes, part)
    raise with_marks_of(failure, RunError(text)) from None


def _users_lines(message: str) -> str:
    """Of the traceback in autograd's warning, from where the engine has called the task."""
    entries = message.partition("\n (Triggered")[0].split('  File "')[1:]
    files = [entry.partition('"')[0] for entry in entries]
    engine = max((n for n, file in enumerate(files) if Path(file).is_relative_to(_OURS / "engine")), default=0)
    return "".join(
        f'  File "{e}' for e, file in list(zip(entries, files, strict=True))[engine:] if _is_users(file)
    ).rstrip()


@contextlib.contextmanager
def after_errors(rehearsal: Rehearsal, *, debugs: bool, detects_anomaly: bool) -> Iterator[None]:
    """Around a step that is expected to fail. The debugger opens on the rank whose code has raised."""
    try:
        with torch.autograd.set_detect_anomaly(detects_anomaly):
            yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if debugs and any(_is_users(frame.f_code.co_filename) for frame in frames):
            traceback.print_exception(error)
            (debugger := rehearsal.world.watchdog.debugger()).reset()
            debugger.interaction(None, error.__traceback__)
        if raised_everywhere(error):
            rehearsal.world.barrier()  # the launcher would end that rank soon after the others
        raise
