"""All the devices of one session."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .configs import DEFAULT_CONFIG
from .interpolators import Interpolator


class Experiment:
    """Opens each configured device that has a folder in the session."""

    def __init__(
        self,
        root_folder: str | Path,
        modality_config: Mapping[str, Any] = DEFAULT_CONFIG["dataset"]["modality_config"],
        cache_data: bool = False,
    ) -> None:
        self.root_folder = Path(root_folder)
        self.modality_config = modality_config
        self.devices: dict[str, Any] = {}
        for folder in sorted(self.root_folder.iterdir()):
            if folder.name in modality_config:
                options = dict(modality_config[folder.name].get("interpolation") or {})
                options.pop("_target_", None)  # meta.yml already says which class reads it
                self.devices[folder.name] = Interpolator.create(folder, cache_data, **options)

    @property
    def device_names(self) -> tuple[str, ...]:
        return tuple(self.devices)

    def interpolate(self, times: Any, device: str | None = None, return_valid: bool = False) -> Any:
        """One device's result, or with no `device` the same with a dict in place of each array."""
        if device is not None:
            return self.devices[device].interpolate(times, return_valid=return_valid)
        values, valid = {}, {}
        for name, interpolator in self.devices.items():
            values[name], valid[name] = interpolator.interpolate(times, return_valid=True)
        return (values, valid) if return_valid else values

    def close(self) -> None:
        for device in self.devices.values():
            device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
