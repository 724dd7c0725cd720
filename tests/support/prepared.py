"""Running the command in a fork that a few lines of Python have prepared."""

# Importing torch takes a worker seconds, which a loader that is a list has no use for.
WITHOUT_TORCH = """
from loaderbench.gate.suites.loader import LoaderSuite
usual = LoaderSuite.__init__

def without_torch(suite, *arguments, **named):
    usual(suite, *arguments, **named)
    vars(suite)["preloaded"] = ("numpy",)  # on the object, since that is sent to the worker

LoaderSuite.__init__ = without_torch
"""


def on_the_path(folder):
    """Does what PYTHONPATH would, for which a new Python would have to be started."""
    return f"""
import os, sys
sys.path.insert(1, {str(folder)!r})
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[1], os.getenv("PYTHONPATH")]))
"""


def command_after(python, preparation):
    """Returns a function like the fixture `loaderbench`."""
    code = f"{preparation}\nimport sys\ndel sys.path[0]\nfrom loaderbench.cli import main\nmain()"

    def run(*arguments, **options):
        done = python("-c", code, *arguments, **options)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    return run
