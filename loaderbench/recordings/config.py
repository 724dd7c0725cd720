"""A lab's experanto configuration, or a sensible one for the devices that its sessions have."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field

from harness.workloads.sizing import Config, Device, setting
from loaderbench import schema
from loaderbench.batches import map_leaves
from loaderbench.errors import UserError
from loaderbench.recordings.session import LABELS, SurveyedSession, conditions
from loaderbench.recordings.spelling import Spellings
from loaderbench.schema import Count, Flag, Number, Positive, Section, Whole
from loaderbench.timing.timeouts import Stuck, within

LOADING = {"batch_size": 16, "shuffle": True, "num_workers": 2, "drop_last": True}
PATIENCE = 5  # seconds for resolving references. A real file needs a small part of one
_LABEL_LIKENESS = 0.6  # from 0 to 1. It is low, since one swap in "tier" changes half the word
_RESPONSE_RATE = 8  # Hz, the usual rate of recorded responses
_OTHER_RATE = 30  # Hz, the usual rate of video
_CHUNK_SECONDS = 2  # the usual length of a training sample: 60 frames and 16 rows of responses
# These keys of a section are for Hydra, or are replaced by --data.
_NOT_FOR_THE_LIBRARY = "_target_", "_partial_", "_recursive_", "_convert_", "root_folder", "dataset"
# Without these there is no telling whether the run would fit in memory.
_SIZES = (
    *("batch_size", "prefetch_factor", "num_workers", "chunk_size", "sampling_rate"),
    *("sample_stride", "rescale_size", "global_sampling_rate", "global_chunk_size"),
    "safe_interval_threshold",
)


# Each of these classes lists the known keys of one section of the file, with their types.
class _Dataloader(Section):
    batch_size: Count | None = None
    prefetch_factor: Count | None = None
    num_workers: Whole | None = None
    timeout: Number | None = None
    shuffle: Flag | None = None
    shuffle_each_epoch: Flag | None = None
    drop_last: Flag | None = None
    pin_memory: Flag | None = None
    persistent_workers: Flag | None = None
    in_order: Flag | None = None


class _Filter(Section):
    target: Any = Field(None, alias="__target__")
    partial: Flag | None = Field(None, alias="__partial__")
    vicinity: Number | None = None


class _Transforms(Section):
    normalization: Any = None


class _Interpolation(Section):
    rescale: Flag | None = None
    rescale_size: list[Count] | None = None
    keep_nans: Flag | None = None
    normalize: Flag | None = None
    use_stimuli_names: Flag | None = None
    interpolation_mode: Any = None
    interpolation_align: Any = None
    interpolation_window: Number | None = None
    smoothing_sigma: Number | None = None


class _DeviceSettings(Section):
    chunk_size: Count | None = None
    sample_stride: Count | None = None
    sampling_rate: Positive | None = None
    offset: Number | None = None
    keep_nans: Flag | None = None
    include_blanks: Flag | None = None
    valid_condition: Any = None
    transforms: _Transforms | None = None
    filters: dict[Any, _Filter] | None = None
    interpolation: _Interpolation | None = None


class _Dataset(Section):
    cache_data: Flag | None = None
    add_behavior_as_channels: Flag | None = None
    replace_nans_with_means: Flag | None = None
    normalize_timestamps: Flag | None = None
    seed: Whole | None = None
    interpolate_precision: Whole | None = None
    global_sampling_rate: Positive | None = None
    global_chunk_size: Count | None = None
    safe_interval_threshold: Number | None = None
    out_keys: Any = None
    modality_config: dict[Any, _DeviceSettings] | None = None


class _Config(Section):
    dataset: _Dataset | None = None
    dataloader: _Dataloader | None = None


class _Condition(Section):
    tier: Any = None
    modality: Any = None
    valid_trial: Flag | None = None


def read(file: Path, notes: list[str]) -> tuple[dict[str, Any], Spellings]:
    """Read a configuration's sections `dataset` and `dataloader`, and how it spells its paths.

    What the user should know about the file is added to `notes`.
    """
    whole = schema.load(file, schema.parse_yaml)
    try:
        sections, texts = within(PATIENCE, lambda: _contents(whole, file, notes))
    except (Stuck, RecursionError):
        raise UserError(f"{file} has references that never end. Write their values out.") from None
    config = schema.check_with_notes(_Config, sections, file, notes, _SIZES)
    if devices := config["dataset"].get("modality_config"):
        config["dataset"]["modality_config"] = {str(name): one for name, one in devices.items()}
        notes += _without_a_value(config, file)
        for one in conditions(devices):
            if isinstance(one, dict):
                one |= schema.check_with_notes(_Condition, one, file, [])
                for key in one.keys() - set(LABELS):
                    known = schema.nearest(str(key), LABELS, _LABEL_LIKENESS) or " or ".join(LABELS)
                    notes.append(
                        f"{file}: unknown key valid_condition.{key}. Did you mean {known}?"
                    )
    return config, Spellings(list(_texts(config["dataset"], config["dataset"])), texts)


def _without_a_value(config: Config, file: Path) -> Iterator[str]:
    """Yield a note if a device has no rate or no chunk size, which a training script may set."""
    devices = config["dataset"]["modality_config"]
    names = [name for name, one in devices.items() if isinstance(one, dict)]
    for key in "sampling_rate", "chunk_size":
        if lacking := [name for name in names if setting(config, name, key) is None]:
            yield (
                f"{file}: {key} has no value for {', '.join(lacking)}, and neither has "
                f"global_{key}. Set one of the two, as your training script does."
            )


def _contents(whole: dict[str, Any], file: Path, notes: list[str]) -> tuple[Any, list[str]]:
    """Resolve a parsed file's references. Return our two sections, and every text in the file."""
    root = OmegaConf.create(flags={"allow_objects": True})
    for key, value in whole.items():
        with suppress(OmegaConfBaseException):  # another program's section may hold anything
            root[key] = map_leaves(_escaped_if_invalid, value)
    return _sections(whole, root, file, notes), list(_texts(whole, root))


def _texts(written: Any, node: Any) -> Iterator[str]:
    """Yield every key and text in `written`, with references resolved by its OmegaConf `node`."""
    for key in written if isinstance(written, dict) else range(len(written)):
        if isinstance(key, str):
            yield key
        with suppress(OmegaConfBaseException):  # the library may never read it
            if isinstance(written[key], dict | list):
                yield from _texts(written[key], node[key])
            elif isinstance(written[key], str) and isinstance(text := node[key], str):
                yield text


def _sections(whole: dict[str, Any], root: Any, file: Path, notes: list[str]) -> dict[str, Any]:
    """Find the sections `dataset` and `dataloader` at any depth, and return them as plain data.

    `whole` is the file as it is written, and `root` is the same as an OmegaConf node.
    """
    everywhere = dict(_mappings(whole, ()))
    candidates = {
        "dataset": [at for at, one in everywhere.items() if "modality_config" in one],
        "dataloader": [
            at
            for at, one in everywhere.items()
            if {"batch_size", "num_workers"} & one.keys() and "loader" in _dotted(at).lower()
        ],
    }
    found: dict[str, Any] = {}
    for name, places in candidates.items():
        node: Any = root
        for key in (place := _chosen(name, places, whole.get(name), file)):
            node = _resolved(node, key, file, notes, deep=False)
        found[name] = _plain(node, file, notes) or {} if place else {}
        if place and place != (name,):
            notes.append(f"The section {name} is taken from {_dotted(place)} in {file}.")
        if isinstance(found[name], dict):
            for key in _NOT_FOR_THE_LIBRARY:
                found[name].pop(key, None)
    if not any(found.values()):
        raise UserError(
            f"{file} has no section dataset or dataloader, and no modality_config anywhere. If "
            "Hydra composes your configuration, give the result of `--cfg job`."
        )
    notes += [f"{file} has no {name}, so ours is used." for name in found if not found[name]]
    return found


def _mappings(value: Any, at: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[Any, Any]]]:
    """Yield each mapping nested in `value`, after the keys that lead to it from `at`."""
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield (*at, key), inner
            yield from _mappings(inner, (*at, key))


def _chosen(name: str, places: list[tuple[Any, ...]], top: Any, file: Path) -> tuple[Any, ...]:
    """Choose which of the likely `places` holds the section `name`, or return () for none.

    The usual name at the top level, whose value is `top`, comes first. Then comes the only likely
    place, or the only one that is for training.
    """
    if (name,) in places or (top is not None and not (places and isinstance(top, dict))):
        return (name,)
    for_training = [at for at in places if "train" in _dotted(at).lower()]
    likely = for_training if len(for_training) == 1 else places
    if len(likely) > 1:
        raise UserError(
            f"{file} has several sections that could be the {name}: "
            f"{', '.join(map(_dotted, places))}. Say which in a line at the top level, such as "
            f"`{name}: ${{{_dotted(places[0])}}}`."
        )
    return likely[0] if likely else ()


def _dotted(place: tuple[Any, ...]) -> str:
    return ".".join(map(str, place))


def _resolved(node: Any, key: Any, file: Path, notes: list[str], deep: bool = True) -> Any:
    """Return `node[key]` with its references resolved, and as plain data if `deep`.

    A reference that leads nowhere gets a note and stays as written, since the library resolves only
    what it reads.
    """
    try:
        value = node[key]
    except OmegaConfBaseException as error:
        cause = str(error).partition("\n")[0]
        notes.append(f"{file}: {error.full_key} has no value ({cause}).")
        raw: Any = OmegaConf.to_container(node)
        return raw[key] if isinstance(node, ListConfig) else raw.get(key)
    return _plain(value, file, notes) if deep else value


def _plain(node: Any, file: Path, notes: list[str]) -> Any:
    """Turn an OmegaConf node into plain dicts and lists, with every reference resolved."""
    if isinstance(node, DictConfig):
        return {key: _resolved(node, key, file, notes) for key in node}
    if isinstance(node, ListConfig):
        return [_resolved(node, index, file, notes) for index in range(len(node))]
    return _escaped(node)  # the library's OmegaConf will read it again


def _escaped(value: Any) -> Any:
    """Escape each `${` in a text, so that OmegaConf does not take it for a reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _escaped_if_invalid(value: Any) -> Any:
    """Escape a text that OmegaConf would refuse as a malformed reference."""
    try:
        if isinstance(value, str) and "${" in value:
            OmegaConf.create([value])
    except OmegaConfBaseException:
        return _escaped(value)
    return value


def completed(config: Mapping[str, Any], sessions: Sequence[SurveyedSession]) -> dict[str, Any]:
    """Fill in what a configuration lacks. By default, each device that all sessions have loads."""
    dataset = dict(config.get("dataset") or {})
    if not dataset.get("modality_config"):
        dataset["modality_config"] = {
            name: _sensible(name, device, sessions)
            for name, device in sessions[0].devices.items()
            if (device.kind != "custom" or name in {"screen", *sessions[0].damaged})
            and all(name in other.devices for other in sessions)
        }
        if "responses" not in dataset["modality_config"]:
            dataset.setdefault("normalize_timestamps", False)
    overrides = {"global_sampling_rate": None, "global_chunk_size": None}  # old commits need them
    return {"dataset": overrides | dataset, "dataloader": dict(config.get("dataloader") or LOADING)}


def _sensible(name: str, device: Device, sessions: Sequence[SurveyedSession]) -> dict[str, Any]:
    """Return the default entry of modality_config for one device."""
    rate = _RESPONSE_RATE if name == "responses" else _OTHER_RATE
    normalized = not any(session.missing_statistics(name) for session in sessions)
    options: dict[str, Any] = {
        "sampling_rate": rate,
        "chunk_size": _CHUNK_SECONDS * rate,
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
