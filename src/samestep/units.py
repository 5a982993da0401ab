"""Lengths of training, as people write them: `100 steps`, `2 epochs`, `1e6 samples`, `5%`, `10 minutes`."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field, PlainSerializer, PlainValidator

from samestep.pace import Pace

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}
_WORK = ("steps", "epochs", "samples")
_SHORT = {"s": "seconds", "sec": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "%": "percent"}
_QUANTITY = re.compile(r"\s*([\d_]*\.?\d+(?:e[+-]?\d{1,2})?)\s*([a-z%]*)\s*")


@dataclass(frozen=True)
class RunSize:
    """What it takes to turn any unit of work into steps."""

    batch_size: int
    steps_per_epoch: int
    total_steps: int
    pace: Pace | None = None
    """Only where the batch size is not the same at every step."""

    def batch_size_at(self, step: int) -> int:
        return self.pace.place(step).batch_size if self.pace else self.batch_size

    def samples_in(self, steps: int) -> int:
        return self.pace.place(steps).seen if self.pace else steps * self.batch_size

    def epochs_in(self, steps: int) -> float:
        return float(self.pace.done(steps, "epochs")) if self.pace else steps / self.steps_per_epoch


@dataclass(frozen=True)
class Quantity:
    amount: Fraction
    unit: str

    def __str__(self) -> str:
        amount = int(self.amount) if self.amount.denominator == 1 else float(self.amount)
        if self.unit == "percent":
            return f"{amount}%"
        return f"{amount} {self.unit[:-1] if amount == 1 else self.unit}"

    @property
    def is_time(self) -> bool:
        return self.unit in _SECONDS

    @property
    def seconds(self) -> float:
        return float(self.amount * _SECONDS[self.unit])

    def exact_steps(self, size: RunSize) -> Fraction:
        if size.pace and self.unit in ("epochs", "samples"):
            return size.pace.steps_for(self.amount, self.unit)
        steps_per_unit = {
            "steps": Fraction(1),
            "epochs": Fraction(size.steps_per_epoch),
            "samples": Fraction(1, size.batch_size),
            "percent": Fraction(size.total_steps, 100),
        }
        return self.amount * steps_per_unit[self.unit]

    def steps(self, size: RunSize) -> int:
        return math.ceil(self.exact_steps(size))


class StepInterval:
    """The steps at which a multiple of an interval has just been reached. It never drifts, and has no state."""

    def __init__(self, interval: Quantity, size: RunSize) -> None:
        self._numerator, self._denominator = interval.exact_steps(size).as_integer_ratio()
        self._interval, self._pace = interval, size.pace if interval.unit in ("epochs", "samples") else None

    def ends_at(self, steps_done: int) -> bool:
        if self._pace and steps_done > 0:
            before, now = (self._pace.done(step, self._interval.unit) for step in (steps_done - 1, steps_done))
            return before // self._interval.amount < now // self._interval.amount
        return steps_done > 0 and steps_done * self._denominator % self._numerator < self._denominator


def parse_quantity(value: Any, units: tuple[str, ...], *, allow_zero: bool) -> Quantity:
    """A bare number takes the first of `units`."""
    match = _QUANTITY.fullmatch(str(value).lower()) if not isinstance(value, bool) else None
    word = match[2] if match else "?"
    unit = _SHORT.get(word) or (word if word in units else f"{word}s" if word else units[0])
    if not match or unit not in units:
        names = ", ".join("%" if name == "percent" else name for name in units)
        raise ValueError(f"expected a number and a unit ({names}), such as '10 {units[0]}'")
    amount = Fraction(match[1].replace("_", ""))
    if amount == 0 and not allow_zero:
        raise ValueError("expected more than zero")
    if unit in ("steps", "samples") and amount.denominator != 1:
        raise ValueError(f"expected a whole number of {unit}")
    return Quantity(amount, unit)


def _reads(*units: str, allow_zero: bool = False) -> PlainValidator:
    return PlainValidator(lambda value: parse_quantity(value, units, allow_zero=allow_zero))


def _read_switch(value: Any) -> Any:
    if value is True:
        raise ValueError("expected a size, such as '2 GB'")
    return 0 if value is False else value


_AS_TEXT = PlainSerializer(str, return_type=str)

# A position in the run, or a stretch of it.
Length = Annotated[Quantity, _reads(*_WORK, "percent", allow_zero=True), _AS_TEXT]
# How often something happens that must not depend on the clock.
Interval = Annotated[Quantity, _reads(*_WORK, "percent"), _AS_TEXT]
IntervalOrTime = Annotated[Quantity, _reads(*_WORK, "percent", *_SECONDS), _AS_TEXT]
Time = Annotated[Quantity, _reads(*_SECONDS), _AS_TEXT]
Bytes = Annotated[ByteSize, Field(ge=0), BeforeValidator(_read_switch)]
