"""What `samestep replay` prints."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from samestep.engine.diagnosis.findings import Narrowed, Part, Survey
from samestep.engine.diagnosis.non_finite import Fault
from samestep.engine.diagnosis.passes import Measured, Passes
from samestep.engine.rehearsal import Outcome
from samestep.errors import abridge
from samestep.logs.console import format_number
from samestep.runs.replay_plan import Plan

_MOST_ROWS, _MOST_LAYERS = 12, 5

FileOf = Callable[[int], str]


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[format_number(cell) if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    more = [f"  ... and {len(cells) - _MOST_ROWS} more"] * (len(cells) > _MOST_ROWS)
    columns = [column for column in zip(head, *cells[:_MOST_ROWS], strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join([*("  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)), *more])


def announcement(plan: Plan) -> str:
    first, last = plan.candidates[0], plan.candidates[-1]
    what = f"step {last}" if first == last else f"the worst of steps {first} to {last}, which that line is the mean of"
    origin = f"the checkpoint of step {plan.first}" if plan.checkpoint else "the run's beginning"
    steps = plan.stop - plan.first
    again = "1 again" if first == last else f"up to {last - first + 1} again"
    return f"Looking into {what}.\nFrom {origin}, that takes {steps:,} step{'s' * (steps != 1)}, and then {again}."


def updates(worst_first: Sequence[Outcome]) -> str:
    has_phases = len({outcome.phase for outcome in worst_first}) > 1
    rows = ([o.step, o.phase * has_phases, o.loss, o.grad_norm, "skipped" * (not o.is_applied)] for o in worst_first)
    return "\nThe updates, worst first:\n" + _table(["step", "phase", "loss", "gradient norm", ""], rows)


def survey(found: Survey, passes: Passes, overflowed: Collection[str], is_stream: bool) -> str:
    whole, is_whole_batch = found.whole, passes.is_whole_batch
    lines = [f"\nStep {passes.state.step + 1}, phase '{passes.phase.name}': {_values(whole)}."]
    if passes.run.config.compile:
        lines.append("From here on the modules are not compiled, so dropout draws other masks.")
    if overflowed:
        lines.append(f"These weights were not finite even before it: {abridge(sorted(overflowed))}.")
    largest = sorted(whole.layers.items(), key=lambda item: -item[1] if math.isfinite(item[1]) else -math.inf)
    if spoilt := [name for name, norm in largest if not math.isfinite(norm)]:
        lines.append(f"Gradients that are not finite: {abridge(spoilt, _MOST_LAYERS)}.")
    elif largest:
        listed = ", ".join(f"{name} {format_number(norm)}" for name, norm in largest[:_MOST_LAYERS])
        lines.append(f"Largest gradients: {listed}.")
    if not whole.is_finite:
        lines.append(_fault(found.fault, whole))
    rows = (
        [part.position, "" if is_whole_batch else part.measured.loss, part.measured.grad_norm, abridge(part.indices, 8)]
        for part in found.parts
    )
    head = ["micro-batch", "loss", "its part of the gradient" if is_whole_batch else "gradient norm"]
    head.append("samples, counted through the run" if is_stream else "samples")
    return "\n".join([*lines, "\nIts micro-batches, worst first:", _table(head, rows)])


def _values(measured: Measured) -> str:
    return f"loss {format_number(measured.loss)}, gradient norm {format_number(measured.grad_norm)}"


def _fault(fault: Fault | None, whole: Measured) -> str:
    if fault is None or (not fault.is_forward and not math.isfinite(whole.loss)):
        if not math.isfinite(whole.loss):
            return "Every module's output is finite, so it goes wrong in the code after them, such as the loss."
        return "The outputs and their gradients are all finite, so it goes wrong in a parameter's gradient or a buffer."
    module = f"{fault.module} ({fault.class_name})"
    if fault.kind == "output gradient":
        return f"First not finite: the gradient at the output of {module}, from the code after it."
    if fault.kind == "input gradient":
        return f"First not finite: the gradient at the input of {module}, from a finite one at its output."
    origin = "from a finite input" if fault.had_finite_input else "whose input, from the batch or other code, was not"
    return f"First not finite: {'the output' if fault.kind == 'output' else 'a buffer'} of {module}, {origin}."


def samples(part: Part, found: Narrowed, file_of: FileOf, passes: Passes) -> str:
    if not found.method:
        return f"\nMicro-batch {part.position} cannot be taken apart: {found.obstacle}."
    sign = 1 if found.method == "without" else -1

    def order(row: int) -> tuple[bool, float]:
        measured = found.each[row]
        return row not in found.culprits, sign * (measured.grad_norm if measured.is_finite else math.inf)

    rows = (
        [
            part.indices[row],
            *found.each[row][:2],
            part.inputs[row] or "",
            file_of(part.indices[row]),
        ]
        for row in sorted(range(len(part.indices)), key=order)
    )
    title = f"Each sample of micro-batch {part.position} alone{', with running statistics' * bool(passes.batch_norms)}:"
    if found.method == "without":
        rest = (
            "The batch without each sample of micro-batch {}:"
            if passes.is_whole_batch
            else "Micro-batch {} without each sample:"
        )
        title = rest.format(part.position)
    return f"\n{title}\n" + _table(["sample", "loss", "gradient norm", "largest input", "file"], rows)


def causes(found: Survey, narrowed: Sequence[tuple[Part, Narrowed]], file_of: FileOf) -> str:
    reasons: dict[int, list[str]] = {}
    for part, own in narrowed:
        for row in own.culprits if part.stands_out or len(found.parts) == 1 else ():
            reason = "it is where the values stop being finite"
            if own.method and (own.method == "alone") == (own.each[row].is_finite == part.measured.is_finite):
                reason = f"alone it has {_values(own.each[row])}"
            if own.method == "without" and own.each[row].is_finite:
                reason = f"without it there is {_values(own.each[row])}"
            reasons.setdefault(part.indices[row], []).append(reason)
    for part, row in ((each, row) for each in found.parts for row in each.unusual):
        size = f"reaches {format_number(part.inputs[row])}, where most reach {format_number(found.usual_input)}"
        reasons.setdefault(part.indices[row], []).append(
            f"its input {size if math.isfinite(part.inputs[row]) else 'is not finite'}"
        )
    lines = [
        f"Suspect: sample {index}{f' ({file})' if (file := file_of(index)) else ''}: {'; '.join(own)}."
        for index, own in list(reasons.items())[:_MOST_ROWS]
    ]
    if not lines:
        few = 0 < 2 * sum(part.stands_out for part in found.parts) <= len(found.parts)
        lines = [
            f"Micro-batch {found.parts[0].position} stands out, but no single sample of it does."
            if few
            else "No sample stands out. If this step is unusual, look at the rate and at the steps before it."
        ]
    return "\n" + "\n".join(lines)
