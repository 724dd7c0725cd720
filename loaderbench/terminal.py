"""Keeping other people's words from acting on the terminal."""

import re

# Control codes but for tab and newline, those that turn the text around, and undecodable bytes.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with each control code escaped, as Python would write it."""
    return _CONTROLS.sub(lambda code: ascii(code[0])[1:-1], text)
