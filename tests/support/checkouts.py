"""Checkouts that exist only in memory."""

from pathlib import Path

from loaderbench.gate.change import Checkout
from loaderbench.gate.sides import Side


def checkout(folder, files):
    found = Checkout.__new__(Checkout)
    found.side = Side(Path(folder), ())
    found.files = {name: text.encode() for name, text in files.items()}
    return found
