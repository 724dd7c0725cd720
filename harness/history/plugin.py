"""The old import path keeps working: a user's asv.conf.json may name it as the plugin."""

from loaderbench.plugin import setup as setup
