"""The plugin's path in an asv.conf.json of version 0.1."""

from loaderbench.plugin import setup as setup
