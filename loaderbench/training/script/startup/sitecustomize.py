"""Python runs this file as it starts. It makes the new process join the watched script's job.

This folder is on PYTHONPATH while the script runs. Any `sitecustomize` that it hides still runs.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]

with suppress(Exception):  # a Python without loaderbench runs as it would have
    import_module("loaderbench.training.script.process").join()

_ours = sys.modules.pop("sitecustomize")
try:
    import_module("sitecustomize")
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
