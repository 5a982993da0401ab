"""The keys that the graph itself reads in each entry of the config. The rest of an entry belongs to its part."""

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

import samestep
from samestep.kit import suggest
from samestep.recipes.graph.checking import checked_model, keys_of

Steps = Annotated[StrictInt, Field(ge=0)]
Period = Annotated[StrictInt, Field(ge=1)]
Names = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
InKey = str | list[str] | dict[str, str] | None
OutKey = str | list[str | None] | dict[str, str] | None


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Timed(Entry):
    after: Steps = 0
    before: Steps | None = None
    every: Period = 1

    @model_validator(mode="after")
    def _runs_at_some_step(self) -> Self:
        if not self.covers(self.after + -self.after % self.every):
            raise ValueError("it would never run: no multiple of 'every' lies between 'after' and 'before'")
        return self

    def covers(self, step: int) -> bool:
        return self.after <= step and (self.before is None or step <= self.before)


class Weights(Entry):
    path: Path
    prefix: str | None = None
    strict: bool = True


def _as_weights(given: Any) -> Any:
    return {"path": given} if isinstance(given, str | PurePath) else given


class NetworkEntry(Entry):
    frozen: bool = False
    weights: Annotated[Weights | None, BeforeValidator(_as_weights)] = None
    after: Steps = 0


class PhaseEntry(Timed):
    trains: Names | None = None
    requires: Names = []
    injectors: dict[str, Any] = {}
    losses: dict[str, Any] = {}


class DatasetEntry(Entry):
    out: OutKey = None


class ReaderEntry(Entry):
    """Of evaluators and pictures."""

    inputs: InKey = Field(None, alias="in")
    autocast: bool = True


class _WriterEntry(ReaderEntry, Timed):
    out: OutKey = None
    only: Literal["train", "eval"] | None = None


class InjectorEntry(_WriterEntry):
    grad: bool = True


class LossEntry(_WriterEntry):
    weight: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    ramp: Steps = 0

    def weight_at(self, step: int) -> float:
        return self.weight * min(1.0, (step - self.after) / self.ramp) if self.ramp else self.weight


Kind = TypeVar("Kind", bound=Entry)


def as_mapping(given: Any, key: str) -> dict[str, Any]:
    """A bare type stands for an entry with no other key."""
    if isinstance(given, str) or callable(given):
        return {"type": given}
    if not isinstance(given, Mapping):
        raise samestep.InputError(f"expected a mapping, such as {{type: NAME}}; found {given!r:.60}.", key=key)
    return dict(given)


def split(model: type[Kind], given: Any, key: str) -> tuple[Kind, dict[str, Any]]:
    """The graph's own keys, checked, and the others."""
    rest = as_mapping(given, key)
    own = {name: value for name in keys_of(model) if (value := rest.pop(name, None)) is not None}
    return checked_model(model, own, key), rest


def present(entries: Mapping[str, Any] | None, key: str) -> dict[str, Any]:
    """Without those set to null, which is how a command line removes one."""
    for name in entries or {}:
        if not isinstance(name, str) or not name or set(name) & set("./:"):
            raise samestep.InputError(f"a name must be text without '.', '/' or ':', not {name!r}.", key=key)
    return {name: entry for name, entry in (entries or {}).items() if entry is not None}


def with_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    """With each value `$name` replaced by that entry of `vars`."""
    variables = options.get("vars") or {}
    unused = dict(variables)

    def visit(value: Any, key: str) -> Any:
        if type(value) is dict:
            return {name: visit(item, f"{key}.{name}") for name, item in value.items()}
        if type(value) is list:
            return [visit(item, f"{key}.{number}") for number, item in enumerate(value)]
        if not (isinstance(value, str) and value.startswith("$") and value[1:].isidentifier()):
            return value
        if value[1:] not in variables:
            raise samestep.InputError(f"options.vars has no '{value[1:]}'. {suggest(value[1:], variables)}", key=key)
        unused.pop(value[1:], None)
        return variables[value[1:]]

    result = visit({**options, "vars": None}, "options")
    for name in unused:
        used = [other for other in variables if other not in unused]
        raise samestep.InputError(f"nothing uses ${name}. {suggest(name, used)}", key=f"options.vars.{name}")
    return result
