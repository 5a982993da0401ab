"""The kinds of value that the scripts' flags take, for argparse."""

import math
from argparse import ArgumentTypeError
from pathlib import Path

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}


def boolean(text: str) -> bool:
    """The scripts take any text for true, even "False". Here it means what it says."""
    if text.lower() not in _TRUTHS:
        raise ArgumentTypeError(f"expected true or false, not '{text}'")
    return _TRUTHS[text.lower()]


def count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a whole number, 0 or more, not '{text}'")
    return int(text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"expected a whole number, 1 or more, not '{text}'")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"expected a number, 0 or more, not '{text}'")
    return float(text)


def place(text: str) -> str:
    """A path made absolute, or a URL as it is."""
    return text if "://" in text else str(Path(text).expanduser().resolve())
