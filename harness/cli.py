"""The old import path keeps working: an earlier editable install has it as its entry point."""

from loaderbench.cli import main as main
