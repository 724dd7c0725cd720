"""Command lines for the `python` fixture that start the command in special surroundings."""

import socket
from pathlib import Path

COMMAND = "from loaderbench.cli import main; main()"

# As torchrun does, but by forking, so that no rank has to import torch anew.
_TWO_RANKS = """
import os, sys
code = sys.argv.pop(1)
ranks = []
for rank in "01":
    if not (pid := os.fork()):
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        exec(code)
        break
    ranks.append(pid)
else:
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks]
    sys.exit(0 if statuses == [0, 0] else f"The ranks ended with {statuses}")
"""

# The fixture `fake_clock`, for a whole process. A forked worker has its own copy of that clock, so
# its work costs the training loop nothing.
MADE_UP_TIME = f"""
import sys, pytest
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.support import clock as fixtures
del sys.path[0]
fixtures.fake_clock.__wrapped__(pytest.MonkeyPatch())
"""


def after(prelude, *arguments):
    """Runs some code, and then the command with these arguments, in one process."""
    return "-c", f"{prelude}\n{COMMAND}", *arguments


def on_two_ranks(code, *arguments):
    """Runs the code in two ranks. It fails unless both pass."""
    return "-c", _TWO_RANKS, code, *arguments


def rendezvous():
    """The variables by which ranks find each other, at a free port of this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return address | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
