"""The base of every group of settings."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True, defer_build=True)


class SettingError(ValueError):
    """Raised by a check across several keys, to say which of them the message is about."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def written(default: object) -> Any:
    """A default in the form that a user would write, which is read as their value would be."""
    return Field(default=default)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)]
PositiveCount = Annotated[int, Field(ge=1), BeforeValidator(_refuse_bool)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_refuse_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_bool)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_refuse_bool)]
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def as_list(value: Any) -> Any:
    """Let a setting that takes several values be given one."""
    return value if value is None or isinstance(value, list | tuple) else [value]


def switched(value: Any) -> Any:
    """Let a group of settings be given as true, for its defaults, or as false."""
    return ({} if value else None) if isinstance(value, bool) else value


Patterns = Annotated[list[str], BeforeValidator(as_list)]
