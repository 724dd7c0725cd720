"""The machine's name and description in the results."""

import os
import platform
import re

from asv import util

from loaderbench import system
from loaderbench.errors import UserError
from loaderbench.folders import digest
from loaderbench.history.store import HARDWARE, Store
from loaderbench.memory import total_memory


def hardware() -> dict[str, str]:
    """Describe the hardware that this process may use. Any change starts a new series."""
    return {
        "os": platform.system(),
        "arch": platform.machine(),
        "cpu": util.get_cpu_info() or platform.machine(),
        "num_cpu": f"{system.core_limit():g}",
        "ram": f"{round(total_memory() / 2**30)} GiB",
    }


def describe(store: Store, name: str | None = None) -> dict[str, str]:
    """Return what asv stores about this machine, including its name.

    Without `name` or LOADERBENCH_MACHINE, the name comes from the hardware: host names change from
    night to night on hosted runners, and do not belong in a public repository. A name that other
    hardware already has in the store gets a suffix.
    """
    here = hardware()
    model = re.sub(r"\((r|tm)\)|\d+-core|processor|cpu|@.*", "", here["cpu"].lower())
    default = "-".join([*re.findall(r"[a-z0-9]+", model), f"{here['num_cpu']}cores"])
    name = name or os.environ.get("LOADERBENCH_MACHINE") or default
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name) or name == "notes":
        raise UserError(
            f"{name!r} cannot name a machine. Set LOADERBENCH_MACHINE to at most 64 letters, "
            "digits, dots and dashes."
        )
    stored = store.load(f"{name}/machine.json")
    if stored and any(stored.get(field) != here[field] for field in HARDWARE):
        name = f"{name[:55]}-{digest([here[field] for field in HARDWARE])}"
    return {"machine": name, **here}
