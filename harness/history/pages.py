"""What the overview and the index of profiles share: escaping, units and the style sheet."""

from pathlib import Path

import jinja2

UNITS = {
    "seconds": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")),
}


def amount(value: float, unit: str = "seconds") -> str:
    """Three digits and a unit."""
    value = float(f"{value:.3g}")
    scale, name = next((step for step in UNITS[unit] if abs(value) >= step[0]), UNITS[unit][-1])
    return f"{value / scale:.4g} {name}" if value else "0"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}×"


def render(template: Path, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"amount": amount, "times": times}
    return environment.get_template(template.name).render(values)
