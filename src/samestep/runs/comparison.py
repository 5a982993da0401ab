"""Whether two runs gave the same result, and if not, where they part."""

import filecmp
import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from samestep.config.changes import Change, differences
from samestep.errors import abridge
from samestep.fileio.json_lines import read_records
from samestep.runs.saved_run import FILES, SavedRun, Weights

_MOST_SHOWN = 5


@dataclass(frozen=True)
class Comparison:
    logs: str | None
    weights: list[str]
    """Lines of text, for what differs."""

    @property
    def is_equal(self) -> bool:
        return self.logs is None and not self.weights


def compare(a: SavedRun, b: SavedRun) -> Comparison:
    for run in (a, b):
        run.weights("last")  # two runs without weights are not thereby equal
    pairs = {which: (a.find_weights(which), b.find_weights(which)) for which in FILES}
    weights = [line for which, pair in pairs.items() for line in _compare_weights(FILES[which], *pair)]
    return Comparison(_first_parting(a, b), weights)


def describe(a: SavedRun, b: SavedRun, comparison: Comparison) -> str:
    if comparison.is_equal:
        return "The runs are equal: the same weights and the same metrics.jsonl."
    changed = [f"  {Change(*difference)}" for difference in differences(a.facts, b.facts)]
    lines = [f"The runs differ. A is {a.name}, B is {b.name}."]
    lines += ["Settings, versions and hardware (A -> B):", *changed] if changed else ["Their settings are the same."]
    lines += [comparison.logs or "The logs are equal.", *(comparison.weights or ["The weights are equal."])]
    rounds_alike = all(run.config.get("bitwise") for run in (a, b))
    if not rounds_alike and any(line.startswith(("  hardware.processes", "  hardware.threads")) for line in changed):
        lines.append("Other process or thread counts round differently, unless both runs have bitwise=true.")
    return "\n".join(lines)


def _first_parting(a: SavedRun, b: SavedRun) -> str | None:
    if all(run.folder.metrics.is_file() for run in (a, b)) and filecmp.cmp(a.folder.metrics, b.folder.metrics, False):
        return None
    for ours, theirs in zip_longest(read_records(a.folder.metrics), read_records(b.folder.metrics)):
        if ours == theirs:
            continue
        if ours is None or theirs is None or _place(ours) != _place(theirs):
            side, line = min(
                ((s, x) for s, x in (("A", ours), ("B", theirs)) if x is not None), key=lambda p: _place(p[1])
            )
            return f"The logs part at step {line.get('step')}: only {side} has a {line.get('split')} line there."
        values = abridge(f"{key} {x} against {y}" for key, x, y in differences(ours, theirs))
        return f"The logs part at step {ours.get('step')} ({ours.get('split')}): {values}."
    return None


def _place(line: dict[str, Any]) -> tuple[int, str]:
    return line.get("step", 0), line.get("split", "")


def _compare_weights(name: str, a: Weights | None, b: Weights | None) -> list[str]:
    if a is None or b is None:
        return [] if a is b else [f"{name}: only {'A' if a else 'B'} has it."]
    if filecmp.cmp(a.file, b.file, shallow=False):
        return []
    from samestep.checkpoint.encoding import encode
    from samestep.checkpoint.weights import read_weights

    ours, theirs = (encode(read_weights(weights.file)) for weights in (a, b))
    names = ours.tensors.keys() | theirs.tensors.keys()
    found = {key: gap for key in names if (gap := _gap(ours.tensors.get(key), theirs.tensors.get(key))) is not None}
    lines = [f"{name}: {len(found)} of {len(names)} tensors differ, these the most:"] if found else []
    worst = sorted(found, key=lambda key: (-found[key][0], key))[:_MOST_SHOWN]
    lines += [f"  {key}: {found[key][1]}" for key in worst]
    other = [
        key for key, _, _ in differences(ours.structure, theirs.structure) if "$tensor" not in key and key not in names
    ]
    return lines + ([f"{name}: this state differs: {abridge(other)}."] if other else [])


def _gap(a: Any, b: Any) -> tuple[float, str] | None:
    """How far apart two tensors are, relative to their size, and the same in words. None if they have the same bits."""
    import torch

    if a is None or b is None:
        return math.inf, f"only {'B' if a is None else 'A'} has it"
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return math.inf, f"{tuple(a.shape)} {a.dtype} against {tuple(b.shape)} {b.dtype}"
    if not a.numel() or torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in (a, b))):
        return None
    a, b = (tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) for tensor in (a, b))
    apart = torch.where(a == b, 0, a - b).abs().nan_to_num(math.inf, math.inf)
    size = max(float(tensor.abs().nan_to_num(0, 0).norm()) for tensor in (a, b))
    relative = float(apart.norm()) / size if size else 0.0
    return relative, f"by {relative:.2g} of its norm, and at most {float(apart.max()):.2g}"
