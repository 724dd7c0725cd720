"""Seeded recordings in experanto's format: a frozen spec says what, and writes itself."""

from harness.synthetic.recordings import SIZES, Session, Sessions, Size, chosen_size, sessions
from harness.synthetic.screens import Clip, Screen
from harness.synthetic.signals import Intervals, Sequence, Spikes
from harness.synthetic.store import Spec, cached, write

__all__ = [
    "SIZES",
    "Clip",
    "Intervals",
    "Screen",
    "Sequence",
    "Session",
    "Sessions",
    "Size",
    "Spec",
    "Spikes",
    "cached",
    "chosen_size",
    "sessions",
    "write",
]
