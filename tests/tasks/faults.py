"""Faults for the test tasks. They come from the environment, so that the config stays the same."""

import os
import signal
import time
from pathlib import Path


def numbers(variable):
    return {int(word) for word in os.environ.get(variable, "").split(",") if word}


def happen(place, step):
    """FAULT is `place:step:rank:action`, with `*` for any rank. With FAULT_ONCE, a file name, it happens once."""
    if os.environ.get("SLOW_RANK") in (None, os.environ.get("RANK", "0")):
        time.sleep(float(os.environ.get(f"SLOW_{place.upper()}", 0)))
    if place == "loss" and "SLOW_WHILE" in os.environ and Path(os.environ["SLOW_WHILE"]).exists():
        time.sleep(0.1)
    if "FAULT" not in os.environ:
        return
    where, when, who, action = os.environ["FAULT"].split(":")
    if (where, int(when)) != (place, step) or who not in ("*", os.environ.get("RANK", "0")):
        return
    if "FAULT_ONCE" in os.environ:
        if Path(os.environ["FAULT_ONCE"]).exists():
            return
        Path(os.environ["FAULT_ONCE"]).touch()
    if action == "raise":
        raise ZeroDivisionError("a fault in the user's code")
    if action == "hang":
        Path("hanging").touch()
        while True:
            time.sleep(0.05)
    if action == "pause":  # until the test lets it go
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.01)
    elif action == "exit":
        raise SystemExit(0)
    elif action.startswith("group-"):
        os.killpg(0, signal.Signals[action.removeprefix("group-")])
    else:
        os.kill(os.getpid(), signal.Signals[action])
