"""Packages that only some recipes need, imported when they are used."""

from importlib import import_module
from types import ModuleType

import samestep


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OSError: a package without its C library
        package = module.partition(".")[0]
        raise samestep.InputError(
            f"{purpose} needs {package} ({error}). Install it: pip install 'samestep[{extra}]'"
        ) from None
