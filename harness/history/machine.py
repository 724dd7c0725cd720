"""The machine's name and description in the results."""

import os
import platform
import re

import psutil
from asv import util

from harness.errors import UserError


def describe(name: str | None = None) -> dict[str, str]:
    """What asv stores about the machine. A change in any field starts a new series.

    Without `name` or LOADERBENCH_MACHINE, the name comes from the hardware: host names change
    from night to night on hosted runners, and do not belong in a public repository.
    """
    cpu, cores = util.get_cpu_info() or platform.machine(), str(os.cpu_count())
    model = re.sub(r"\((r|tm)\)|\d+-core|processor|cpu|@.*", "", cpu.lower())
    default = "-".join([*re.findall(r"[a-z0-9]+", model), f"{cores}cores"])
    name = name or os.environ.get("LOADERBENCH_MACHINE") or default
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name) or name == "notes":
        raise UserError(
            f"{name!r} cannot name a machine. Set LOADERBENCH_MACHINE to at most 64 letters, "
            "digits, dots and dashes."
        )
    return {
        "machine": name,
        "os": platform.system(),
        "arch": platform.machine(),
        "cpu": cpu,
        "num_cpu": cores,
        "ram": f"{round(psutil.virtual_memory().total / 2**30)} GiB",
    }
