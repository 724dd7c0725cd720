"""A lab's experanto configuration, or a sensible one for the devices that its sessions have."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException
from pydantic import AfterValidator

from harness.batches import map_leaves
from harness.errors import UserError
from harness.workloads.sizing import Device
from loaderbench import schema
from loaderbench.lab.session import LABELS, Session
from loaderbench.lab.survey import composed
from loaderbench.schema import Count, Flag, Number, Positive, Text, Whole, check, section

LOADING = {"batch_size": 16, "shuffle": True, "num_workers": 2, "drop_last": True}
MOST_VALUES = 100_000  # in a file, with its anchors expanded
_RATE_AND_CHUNK = "sampling_rate", "chunk_size"

_Name = Annotated[Text, AfterValidator(composed)]
_Dataloader = section(
    **dict.fromkeys(("batch_size", "prefetch_factor"), Count),
    **dict.fromkeys(("shuffle", "shuffle_each_epoch", "drop_last", "pin_memory"), Flag),
    **dict.fromkeys(("persistent_workers", "in_order"), Flag),
    num_workers=Whole,
    timeout=Number,
)
_Device = section(
    **dict.fromkeys(("chunk_size", "sample_stride"), Count),
    **dict.fromkeys(("keep_nans", "include_blanks"), Flag),
    sampling_rate=Positive,
    offset=Number,
    valid_condition=Any,
    transforms=section(normalization=Any),
    filters=section(nan_filter=section(__target__=Text, __partial__=Flag, vicinity=Number)),
    interpolation=section(
        **dict.fromkeys(("rescale", "keep_nans", "normalize", "use_stimuli_names"), Flag),
        **dict.fromkeys(("interpolation_mode", "interpolation_align"), Text),
        **dict.fromkeys(("interpolation_window", "smoothing_sigma"), Number),
        rescale_size=list[Count],
    ),
)
_Dataset = section(
    **dict.fromkeys(("cache_data", "add_behavior_as_channels", "replace_nans_with_means"), Flag),
    **dict.fromkeys(("seed", "interpolate_precision"), Whole),
    normalize_timestamps=Flag,
    global_sampling_rate=Positive,
    global_chunk_size=Count,
    safe_interval_threshold=Number,
    out_keys=list[_Name],
    modality_config=dict[_Name, _Device],  # type: ignore[valid-type]
)
_Condition = section(tier=Any, modality=Any, valid_trial=Flag)


def read(file: Path) -> dict[str, Any]:
    """The sections `dataset` and `dataloader`, as far as the file has them."""
    whole = check(section(dataset=Any, dataloader=Any), schema.load(file, schema.parse_yaml), file)
    config = check(section(dataset=_Dataset, dataloader=_Dataloader), _resolved(whole, file), file)
    if not any(config.values()):
        raise UserError(
            f"{file} has no section dataset or dataloader. If Hydra composes your configuration, "
            "save the result of `--cfg job --resolve`, and give that."
        )
    dataset, under = config["dataset"], "dataset.modality_config"
    if devices := dataset.get("modality_config"):
        schema.require(devices, ["screen"], file, under)
        needed = [key for key in _RATE_AND_CHUNK if not dataset.get(f"global_{key}")]
        for name, device in devices.items():
            schema.require(device, needed, file, f"{under}.{name}")
        screen, under = devices["screen"], f"{under}.screen.valid_condition"
        if isinstance(wanted := screen.get("valid_condition"), list):
            screen["valid_condition"] = [_condition(one, file, under) for one in wanted]
        elif wanted is not None:
            screen["valid_condition"] = _condition(wanted, file, under)
    return config


def _condition(content: Any, file: Path, under: str) -> dict[str, Any]:
    condition = check(_Condition, content, file, under)
    for key in condition.keys() - set(LABELS):
        known = schema.nearest(str(key), LABELS, 0.6) or " or ".join(LABELS)
        raise UserError(f"{file}: unknown key {under}.{key}. Did you mean {known}?")
    return condition


def _resolved(whole: dict[str, Any], file: Path) -> Any:
    """The two sections, with references such as ${training.batch_size} filled in."""
    values = [whole]
    for value in values:  # OmegaConf would expand anchors that multiply until the memory is gone
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > MOST_VALUES:
            raise UserError(f"{file} expands to over {MOST_VALUES:,} values. Use fewer anchors.")
    root = OmegaConf.create(flags={"allow_objects": True})
    own = {key: whole.get(key) or {} for key in ("dataset", "dataloader")}
    try:
        for key, value in whole.items():
            with suppress(OmegaConfBaseException):  # another program's section may hold anything
                root[key] = value
        sections = OmegaConf.create(map_leaves(_escaped, own), root)
        return OmegaConf.to_container(sections, resolve=True)
    except InterpolationKeyError as error:
        raise UserError(
            f"{file}: {error.full_key} names no key in this file. Write its value."
        ) from None
    except (OmegaConfBaseException, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"{file} cannot be resolved: {cause}. Write the value out.") from None


def _escaped(value: Any) -> Any:
    """A reference inside a longer text, such as ${hydra:runtime.cwd}/data, stays as it is."""
    if not isinstance(value, str) or re.fullmatch(r"\$\{.*\}", value):
        return value
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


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
    normalized = not any(session.missing_statistics(name) for session in sessions)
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
