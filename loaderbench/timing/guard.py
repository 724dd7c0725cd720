"""A fault in the timers turns one part of them off, and never reaches the user's training."""

import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Value = TypeVar("Value")

# The parts, as the line about a fault names them.
BATCHES = "timing the DataLoaders"
STAGES = "timing inside the DataLoaders"
SAMPLES = "sampling lines"
CALLS = "watching the dataset's calls"
STEPS = "counting steps"
GPU = "timing the GPU"
MEMORY = "watching memory"
LOAD = "reading the machine's load"

failures: dict[str, str] = {}  # each part that is off, and why
_is_quiet = False
_LONGEST_REASON = 200  # characters, as an error's text may hold a whole batch


def attempt(part: str, function: Callable[..., Value], *args: Any) -> Value | None:
    """Call a function of ours. Return None if it fails, or if its part has failed before."""
    if part in failures:
        return None
    try:
        return function(*args)
    except Exception as error:
        if _is_from_a_signal_handler(error):
            raise
        turn_off(part, f"{type(error).__name__}: {error}")
        return None


def turn_off(part: str, reason: str) -> None:
    """Turn a part off, and say so once on standard error."""
    if part in failures:
        return
    printable = "".join(c if c.isprintable() else " " for c in reason)
    failures[part] = " ".join(printable.split())[:_LONGEST_REASON]
    if not _is_quiet:
        with suppress(OSError, ValueError):
            line = f"loaderbench: {part} is off after {failures[part]}. The script goes on."
            print(line, file=sys.stderr, flush=True)


def be_quiet() -> None:
    """Print no faults in this process. A worker's travel with its batches, and are shown once."""
    global _is_quiet
    _is_quiet = True


def notes() -> list[str]:
    """Return a sentence for the report about each part that is off."""
    return [f"A part is missing: {part} failed with {why}." for part, why in list(failures.items())]


def _is_from_a_signal_handler(error: Exception) -> bool:
    """Return whether a signal handler of the script's raised this error.

    A handler runs wherever the main thread is, and what it raises is meant for the script.
    """
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
