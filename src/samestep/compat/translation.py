"""What each script's module is made of. It has one function:

def translate(arguments: list[str], processes: int) -> Translation

`processes` counts those of the whole job. The command has already taken out its own flags (--out, --nproc, --stop-at,
--accept-changes, --print-config) and any `--set key=value`.
"""

import argparse
from dataclasses import dataclass, field
from typing import Any, NoReturn

from samestep.errors import InputError, suggest


@dataclass
class Translation:
    config: dict[str, Any]
    """Whole, as a YAML file would hold it, with absolute paths."""
    out: str | None = None
    """The run folder, if the script's flags name one."""
    warnings: list[str] = field(default_factory=list)


class Flags(argparse.ArgumentParser):
    """A script's flags: those that we honour (`add_argument`), and those that did nothing."""

    def __init__(self, name: str, description: str, *, add_help: bool = True) -> None:
        super().__init__(prog=f"samestep compat {name}", description=description, allow_abbrev=False, add_help=add_help)
        self.warnings: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{self.prog}: {message}")

    def without_effect(self, *names: str, why: str, nargs: int | str | None = None) -> None:
        """Accepted with one warning. A switch has `nargs=0`."""
        self.add_argument(*names, action=_Noted, nargs=nargs, const=why, help=f"No effect: {why}")

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def read(self, arguments: list[str]) -> argparse.Namespace:
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            flag = unknown[0].partition("=")[0]
            is_setting = "=" in unknown[0] and not flag.startswith("-")
            hint = (
                f"For a setting, give --set {unknown[0]}" if is_setting else suggest(flag, self._option_string_actions)
            )
            self.error(f"the script has no flag {flag}. {hint}")
        return given


class _Noted(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        parser.warn(f"{self.option_strings[0]} has no effect: {self.const}")
