"""The entry point of the command, in an editable install of version 0.1."""

from loaderbench.cli import main as main
