"""The machine's name and description in the results."""

import os
import platform
import re

import psutil
from asv import util

from harness.errors import UserError


def describe() -> dict[str, str]:
    """What asv stores about the machine. A change in any field starts a new series.

    The name is LOADERBENCH_MACHINE, or else comes from the hardware: host names change from night
    to night on hosted runners, and do not belong in a public repository.
    """
    cpu, cores = util.get_cpu_info() or platform.machine(), str(os.cpu_count())
    model = re.sub(r"\((r|tm)\)|\d+-core|processor|cpu|@.*", "", cpu.lower())
    default = "-".join([*re.findall(r"[a-z0-9]+", model), f"{cores}cores"])
    name = os.environ.get("LOADERBENCH_MACHINE") or default
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name) or name == "notes":
        raise UserError(
            f"LOADERBENCH_MACHINE is {name!r}. Use up to 64 letters, digits, dots and dashes."
        )
    return {
        "machine": name,
        "os": platform.system(),
        "arch": platform.machine(),
        "cpu": cpu,
        "num_cpu": cores,
        "ram": f"{round(psutil.virtual_memory().total / 2**30)} GiB",
    }
