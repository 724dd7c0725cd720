"""A lab's experanto configuration, or a sensible one for the devices that its sessions have."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import textfiles
from harness.errors import UserError
from harness.recordings.survey import LABELS, Device, Session
from harness.textfiles import anything, composed, conform, count, each, flag, number, positive

LOADING = {"batch_size": 16, "shuffle": True, "num_workers": 2, "drop_last": True}

_TOP: textfiles.Rules = {
    "dataset": {
        **dict.fromkeys(
            ("cache_data", "add_behavior_as_channels", "replace_nans_with_means"), flag
        ),
        **dict.fromkeys(("seed", "interpolate_precision"), textfiles.whole),
        "normalize_timestamps": flag,
        "global_sampling_rate": positive,
        "global_chunk_size": count,
        "safe_interval_threshold": number,
        "out_keys": each(composed),
        "modality_config": {},
    },
    "dataloader": {
        **dict.fromkeys(("batch_size", "prefetch_factor"), count),
        **dict.fromkeys(("shuffle", "shuffle_each_epoch", "drop_last", "pin_memory"), flag),
        **dict.fromkeys(("persistent_workers", "in_order"), flag),
        "num_workers": textfiles.whole,
        "timeout": number,
    },
}
_DEVICE: textfiles.Rules = {
    **dict.fromkeys(("chunk_size", "sample_stride"), count),
    **dict.fromkeys(("keep_nans", "include_blanks"), flag),
    "sampling_rate": positive,
    "offset": number,
    "valid_condition": anything,
    "transforms": {"normalization": anything},
    "filters": {"nan_filter": {"__target__": str, "__partial__": flag, "vicinity": number}},
    "interpolation": {
        **dict.fromkeys(("rescale", "keep_nans", "normalize", "use_stimuli_names"), flag),
        **dict.fromkeys(("interpolation_mode", "interpolation_align"), str),
        **dict.fromkeys(("interpolation_window", "smoothing_sigma"), number),
        "rescale_size": each(count),
    },
}
_CONDITION: textfiles.Rules = dict.fromkeys(LABELS, anything) | {"valid_trial": flag}


def read(file: Path) -> dict[str, Any]:
    """The sections `dataset` and `dataloader`, as far as the file has them."""
    whole = textfiles.read_yaml(file)
    sections = conform(whole, dict.fromkeys(_TOP, anything), file)
    config = conform({k: _resolved(sections.get(k) or {}, whole, file) for k in _TOP}, _TOP, file)
    if not any(config.values()):
        raise UserError(
            f"{file} has no section dataset or dataloader. If Hydra composes your configuration, "
            "save the result of `--cfg job --resolve`, and give that."
        )
    dataset, under = config["dataset"], "dataset.modality_config."
    if devices := dataset.get("modality_config"):
        textfiles.require(devices, ["screen"], file, under)
        needed = [
            key for key in ("sampling_rate", "chunk_size") if not dataset.get(f"global_{key}")
        ]
        dataset["modality_config"] = {
            composed(name): conform(device, _DEVICE, file, needed, f"{under}{name}.")
            for name, device in devices.items()
        }
        screen, under = dataset["modality_config"]["screen"], f"{under}screen.valid_condition."
        if isinstance(wanted := screen.get("valid_condition"), list):
            screen["valid_condition"] = [_condition(one, file, under) for one in wanted]
        elif wanted is not None:
            screen["valid_condition"] = _condition(wanted, file, under)
    return config


def _condition(content: Any, file: Path, under: str) -> dict[str, Any]:
    condition = conform(content, _CONDITION, file, under=under)
    for key in condition:
        if key not in LABELS:
            known = textfiles.nearest(str(key), LABELS, 0.6) or " or ".join(LABELS)
            raise UserError(f"{file}: unknown key {under}{key}. Did you mean {known}?")
    return condition


def _resolved(value: Any, whole: dict[str, Any], file: Path, depth: int = 0) -> Any:
    """OmegaConf's references to other keys, such as ${training.batch_size}, filled in."""
    if depth > 20:
        raise UserError(f"{file} has a value that refers to itself. Write the value out.")
    if isinstance(value, dict):
        return {key: _resolved(item, whole, file, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, whole, file, depth + 1) for item in value]
    if not (isinstance(value, str) and (reference := re.fullmatch(r"\$\{(.*)\}", value))):
        return value
    found: Any = whole
    for key in reference[1].split("."):
        if not isinstance(found, dict) or key not in found:
            raise UserError(f"{file}: {value} names no key in this file. Write the value out.")
        found = found[key]
    return _resolved(found, whole, file, depth + 1)


def completed(config: Mapping[str, Any], sessions: Sequence[Session]) -> dict[str, Any]:
    """What the configuration leaves out: two seconds of each device that all sessions have."""
    dataset = dict(config.get("dataset") or {})
    if not dataset.get("modality_config"):
        dataset["modality_config"] = {
            name: _sensible(name, device, sessions)
            for name, device in sessions[0].devices.items()
            if device.kind != "custom" and all(name in other.devices for other in sessions)
        }
        if "responses" not in dataset["modality_config"]:
            dataset.setdefault("normalize_timestamps", False)
    overrides = {"global_sampling_rate": None, "global_chunk_size": None}  # old commits need them
    return {"dataset": overrides | dataset, "dataloader": dict(config.get("dataloader") or LOADING)}


def _sensible(name: str, device: Device, sessions: Sequence[Session]) -> dict[str, Any]:
    rate = 8 if name == "responses" else 30
    normalized = not any(statistics_missing(session, name) for session in sessions)
    options: dict[str, Any] = {
        "sampling_rate": rate,
        "chunk_size": 2 * rate,
        "offset": 0,
        "transforms": {"normalization": "normalize"} if normalized else {},
        "interpolation": {},
    }
    if name == "screen":
        tiers = Counter(str(label[0]) for label in device.labels if label[1] in ("video", "image"))
        tier = "train" if "train" in tiers else max(tiers, key=tiers.__getitem__, default="blank")
        options |= {"sample_stride": 1, "include_blanks": True, "valid_condition": {"tier": tier}}
        if any(session.devices[name].mixed for session in sessions):
            options["interpolation"] = {"rescale": True, "rescale_size": list(device.shape[:2])}
    return options


def statistics_missing(session: Session, device: str) -> Path | None:
    """The file that normalizing this device would fail on."""
    folder = Path(session.mended.get(session.folder / device, session.folder / device))
    files = (folder / "meta" / name for name in ("means.npy", "stds.npy"))
    return next((file for file in files if not file.is_file()), None)
