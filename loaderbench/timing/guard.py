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
STEPS = "counting steps"
GPU = "timing the GPU"
MEMORY = "watching memory"
LOAD = "reading the machine's load"

failures: dict[str, str] = {}  # each part that is off, and why
_is_quiet = False


def attempt(part: str, function: Callable[..., Value], *args: Any) -> Value | None:
    """Call a function of ours. None if it fails, or if its part has failed before."""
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
    if part in failures:
        return
    failures[part] = " ".join("".join(c if c.isprintable() else " " for c in reason).split())[:200]
    if not _is_quiet:
        with suppress(OSError, ValueError):
            line = f"loaderbench: {part} is off after {failures[part]}. The script goes on."
            print(line, file=sys.stderr, flush=True)


def be_quiet() -> None:
    """For a loader's worker, whose faults travel with its batches and are shown once for all."""
    global _is_quiet
    _is_quiet = True


def notes() -> list[str]:
    return [f"A part is missing: {part} failed with {why}." for part, why in list(failures.items())]


def _is_from_a_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread is, and what it raises is meant for the script."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
