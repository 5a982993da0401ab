"""What each script's module is made of. It has one function:

def translate(arguments: list[str], processes: int) -> Translation

`processes` counts those of the whole job. The command has already taken out its own flags (--out, --nproc, --stop-at,
--accept-changes, --eval-only, --print-config) and any `--set key=value`.
"""

import argparse
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from samestep.errors import InputError, suggest


@dataclass(frozen=True)
class RunFacts:
    """What is known only once the flags have been read."""

    out: str | None = None
    stored: dict[str, Any] | None = None
    """The config of the run that is there already."""
    set_keys: tuple[str, ...] = ()
    """Those of `--set`."""


@dataclass
class Translation:
    config: dict[str, Any]
    """Whole, as a YAML file would hold it, with absolute paths."""
    out: str | None = None
    """The run folder, if the script's flags name one."""
    warnings: list[str] = field(default_factory=list)
    only_evaluates: bool = False
    for_run: "Callable[[RunFacts], Translation] | None" = None
    """For a script whose translation depends on them."""


def start_from(config: dict[str, Any], path: str, optimizer_key: str, flags: "Flags") -> None:
    """A run goes on from the script's own checkpoint. Any other file gives its weights to a new run."""
    from samestep.checkpoint.foreign import read_torch_file

    with contextlib.suppress(InputError):  # init_from says what is wrong, unless the run has begun already
        if isinstance(optimizer := read_torch_file(Path(path)).get(optimizer_key), dict) and optimizer.get("state"):
            config["options"]["resume_from"] = path
            return
    config["init_from"] = {"path": path, "strict": True}
    if Path(path).exists():
        flags.warn(f"{path} gives only the weights, to a new run. To resume a run, repeat its command.")


def keep_as_stored(config: dict[str, Any], stored: dict[str, Any]) -> None:
    """A run that has begun keeps its network, and the way in which it began."""
    options, earlier = config.get("options", {}), stored.get("options", {})
    if earlier.get("aspp_bn_eps") is None:
        options.pop("aspp_bn_eps", None)
    if "init_from" in stored and "resume_from" in options:
        config["init_from"] = {"path": options.pop("resume_from"), "strict": True}
    elif earlier.get("resume_from") and config.get("init_from", {}).get("path") == earlier["resume_from"]:
        options["resume_from"] = config.pop("init_from")["path"]  # the file is gone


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
