"""Importing this does the work that every run of pip repeats, for a fork server to share."""

import pip._internal.cli.main
import pip._internal.commands.install
import pip._internal.operations.install.wheel
import pip._internal.resolution.resolvelib.resolver  # noqa: F401
from pip._internal.network.session import user_agent
from pip._internal.utils.compatibility_tags import get_supported

user_agent()
get_supported()
