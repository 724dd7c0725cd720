"""Reading a session's metadata and file headers, to size a run and to explain a failure.

The library decides what it can read, so all that is found here is a note.
"""

import glob
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from harness.workloads.sizing import Device
from loaderbench import schema
from loaderbench.errors import UserError
from loaderbench.recordings.session import END_MARGIN, LABELS, SurveyedSession
from loaderbench.schema import Count, Flag, Number, Positive, Section, Text, Whole, check, require

_TRIAL_DIGITS = 5  # in the name of a trial's file. experanto finds no others
_FLOAT32_BYTES = 4  # the library turns mapped signals and blank frames into this type
_FLOAT64_BYTES = 8  # of one spike's time


# Each of these classes lists the known keys of one kind of metadata file, with their types.
class _DeviceMeta(Section):
    modality: Text | None = None
    dtype: Text | None = None
    start_time: Number | None = None
    end_time: Number | None = None
    sampling_rate: Positive | None = None
    n_signals: Count | None = None
    n_timestamps: Count | None = None
    is_mem_mapped: Flag | None = None
    phase_shift_per_signal: Flag | None = None
    use_stimuli_names: Flag | None = None
    spike_indices: list[Whole] | None = None


class _TrialMeta(Section):
    first_frame_idx: Whole | None = None
    image_size: list[Count] | None = None
    encoded: Flag | None = None
    interleave_value: Number | None = None


class _Video(_TrialMeta):
    num_frames: Whole | None = None


def _cut_short(file: Path, detail: str = "") -> UserError:
    return _damaged(file, f"is cut short{detail}")


def device_folders(folder: Path) -> dict[str, Path]:
    """Return a session's devices by name: its folders that hold a meta.yml."""
    found = (entry for entry in sorted(folder.iterdir()) if not entry.name.startswith("."))
    return {entry.name: entry for entry in found if os.path.exists(entry / "meta.yml")}


def survey(folder: Path, wanted: Mapping[str, Any] | None = None) -> SurveyedSession:
    """Read a session's metadata and headers. `wanted` is a modality_config, or None for all."""
    session = SurveyedSession(folder)
    for name, place in device_folders(folder).items():
        if wanted is None or name in wanted:
            options = (wanted[name].get("interpolation") if wanted else None) or {}
            session.devices[name], reader = Device("custom"), _SessionReader(session, place)
            # An interpolator of the lab's own may keep its data in any way.
            if str(options.get("_target_", "experanto.")).startswith("experanto."):
                session.damaged.add(name)
                with reader.noting():
                    session.devices[name] = reader.device(bool(options.get("use_stimuli_names")))
                    session.damaged.remove(name)
    return session


def _parsed(text: str) -> Any:
    """Parse JSON for comparing. NaN becomes text, as it would be unequal to itself."""
    return json.loads(text, parse_constant=str)  # NaN is unequal to itself


def _damaged(file: Path, problem: str) -> UserError:
    return UserError(f"{file} {problem}. Copy or export the recording again.")


class _SessionReader:
    """Reads the metadata and headers of one device, and adds what is wrong to its session."""

    def __init__(self, session: SurveyedSession, folder: Path) -> None:
        self.session, self.folder, self.file = session, folder, folder / "meta.yml"

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Turn an error within `with` into a note on the session."""
        try:
            yield
        except UserError as problem:
            self.session.notes.append(str(problem))

    def device(self, by_name: bool) -> Device:
        """Describe the device. `by_name` says that a screen's files are named by their stimuli."""
        meta = self._metadata(self.file)
        require(meta, ["modality"], self.file)
        readers = {
            "sequence": self._sequence,
            "screen": lambda meta: self._screen(by_name or bool(meta.get("use_stimuli_names"))),
            "time_interval": self._intervals,
            "spikes": self._spikes,
        }
        if meta["modality"] in readers:
            return readers[meta["modality"]](meta)
        if meant := schema.nearest(meta["modality"], readers):
            raise UserError(f"{self.file}: no modality {meta['modality']}. Did you mean {meant}?")
        return Device("custom")

    def _metadata(self, file: Path) -> dict[str, Any]:
        """Read a device's meta.yml as the library takes it, where any text in a flag is true."""
        raw = self._read(file)
        notes, needed = self.session.notes, _DeviceMeta.model_fields
        meta = schema.check_with_notes(_DeviceMeta, raw, file, notes, needed)
        self._compare(file, raw, meta)
        return meta | {key: bool(raw[key]) for key in meta if isinstance(meta[key], bool)}

    def _of_a_trial(self, file: Path, raw: Any) -> dict[str, Any]:
        """Check a trial's metadata. Unknown keys pass, since labs add many of their own."""
        raw = check(Section, raw, file)
        # The library reads num_frames only of a video.
        rules = _Video if str(raw.get("modality")).lower() == "video" else _TrialMeta
        meta = raw | check(rules, {key: raw[key] for key in raw if key in rules.model_fields}, file)
        self._compare(file, raw, meta)
        return meta

    def _read(self, file: Path) -> dict[str, Any]:
        """Parse a YAML file, and note if it is not in UTF-8."""
        content = schema.load(file, schema.parse_yaml)
        if "\ufffd" in file.read_bytes().decode(errors="replace"):
            problem = "it is not UTF-8, which is all that experanto reads. Save it as UTF-8."
            self.session.misread.append((file, "", problem))
        return content

    def _compare(self, file: Path, raw: dict[str, Any], meant: dict[str, Any]) -> None:
        """Note each value that is text to the library, and means something else to a person."""
        for key, value in meant.items():
            pairs = (
                zip(raw[key], value, strict=False) if type(value) is list else [(raw[key], value)]
            )
            for written, own in pairs:
                if not isinstance(written, str) or isinstance(own, str) or own is True:
                    continue
                problem = (
                    f"{key} is the text {written!r}, which experanto takes for true. Write false"
                )
                if own is not False:
                    number = np.format_float_positional(own, trim="-")
                    problem = f"{key} is the text {written!r}, and no number. Write {number}"
                self.session.misread.append((file, key, f"{problem}, with no quotes."))
                break

    def _span(self, meta: dict[str, Any]) -> tuple[float, float]:
        """Return the device's start and end, in seconds."""
        require(meta, ["start_time", "end_time"], self.file)
        if meta["end_time"] <= meta["start_time"]:
            raise UserError(f"{self.file}: end_time is not after start_time. Correct them.")
        return meta["start_time"], meta["end_time"]

    def _find(self, file: Path) -> Path:
        """Return `file`, or raise an error that says it is missing."""
        if not file.is_file():
            if others := sorted(file.parent.glob(f"{glob.escape(file.stem)}.*")):
                raise UserError(f"{file} is missing, and experanto does not read {others[0].name}.")
            raise _damaged(file, "is missing")
        return file

    def _array(self, file: Path) -> np.ndarray:
        """Map a .npy file without reading its data, or raise an error that names the damage."""
        try:
            array = np.load(self._find(file), mmap_mode="r")
        except (ValueError, EOFError, BadZipFile) as error:
            if isinstance(error, EOFError) or re.search("mmap length|EOF", str(error)):
                raise _cut_short(file) from None
            array = None
        if not isinstance(array, np.ndarray):
            raise _damaged(file, "is not a NumPy array")
        return array

    def _raw(self, name: str, dtype: str, shape: tuple[int, ...]) -> np.dtype:
        """Check that a file with no header has the size for this shape, and return its type."""
        try:
            stored = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            raise UserError(f"{self.file}: no dtype {dtype}. Write one such as float32.") from None
        size = self._find(self.folder / name).stat().st_size
        needed = math.prod(shape) * stored.itemsize
        said = f"{size:,} bytes, and meta.yml needs {needed:,} for {shape} of {stored}"
        if size < needed:
            raise _cut_short(self.folder / name, f": it has {said}")
        if size > needed:
            self.session.notes.append(f"{self.folder / name} has {said}. Is meta.yml right?")
        return stored

    def _sequence(self, meta: dict[str, Any]) -> Device:
        """Describe a device of evenly sampled signals, and check its data against `meta`."""
        require(meta, ["sampling_rate", "n_signals"], self.file)
        (start, end), signals = self._span(meta), meta["n_signals"]
        if mapped := bool(meta.get("is_mem_mapped")):
            require(meta, ["dtype", "n_timestamps"], self.file)
            rows = meta["n_timestamps"]
            dtype = self._raw("data.mem", meta["dtype"], (rows, signals))
        else:
            data = self._array(self.folder / "data.npy")
            if data.shape[1:] != (signals,):
                raise UserError(
                    f"{self.folder / 'data.npy'} has the shape {data.shape}, and meta.yml says "
                    f"{signals} signals. Correct n_signals, or store it as (times, signals)."
                )
            rows, dtype = len(data), data.dtype
        expected = (end - start) * meta["sampling_rate"]
        runs_out = expected - END_MARGIN * meta["sampling_rate"] > rows + 1
        leaves_half_unread = expected + 2 < rows / 2
        if runs_out or leaves_half_unread:
            self.session.notes.append(
                f"{self.file}: {end - start:g} s at {meta['sampling_rate']:g} Hz do not match the "
                f"{rows:,} samples stored, so the library may read the wrong ones or run out. "
                "Check end_time, and that sampling_rate is in samples a second."
            )
        kind = "sequence"
        if meta.get("phase_shift_per_signal"):
            file = self.folder / "meta/phase_shifts.npy"
            kind, shifts = "phase_shifted", self._array(file)
            if shifts.size != signals:
                raise _damaged(file, f"has {shifts.size} shifts for {signals} signals")
            start, end = start + float(shifts.max()), end + float(shifts.min())
        nbytes = rows * signals * (_FLOAT32_BYTES if mapped else dtype.itemsize)
        return Device(kind, start, end, (signals,), dtype.name, nbytes, mapped)

    def _intervals(self, meta: dict[str, Any]) -> Device:
        """Describe a device of labelled time intervals."""
        if not isinstance(labels := meta.get("labels"), dict):
            raise UserError(f"{self.file}: labels must give each label's file. Add them.")
        nbytes = sum(self._array(self.folder / str(name)).nbytes for name in labels.values())
        return Device("time_interval", *self._span(meta), (len(labels),), "bool", nbytes)

    def _spikes(self, meta: dict[str, Any]) -> Device:
        """Describe a device of spike times, and check that all of them are stored."""
        require(meta, ["spike_indices"], self.file)
        spikes, neurons = max(meta["spike_indices"], default=0), len(meta["spike_indices"]) - 1
        if mapped := bool(meta.get("is_mem_mapped")):
            self._raw("spikes.mem", meta.get("dtype") or "float64", (spikes,))
        elif (stored := self._array(self.folder / "spikes.npy").size) < spikes:
            problem = f": it has {stored:,} spikes, and spike_indices in meta.yml needs {spikes:,}"
            raise _cut_short(self.folder / "spikes.npy", problem)
        nbytes = _FLOAT64_BYTES * spikes
        return Device("spikes", *self._span(meta), (neurons,), "float64", nbytes, mapped)

    def _trials(self) -> Iterator[tuple[Path, str, dict[str, Any]]]:
        """Yield each trial's file, name and metadata, as the library finds them.

        It reads its index if there is one, and else the files whose names have five digits.
        """
        folder, index = self.folder / "meta", self.folder / "combined_meta.json"
        listed = sorted(os.listdir(folder)) if folder.is_dir() else []
        files = {name[:-4]: folder / name for name in listed if re.fullmatch(r"\d+\.yml", name)}
        if not index.exists():
            if not os.access(self.folder, os.W_OK):
                self.session.notes.append(
                    f"{self.folder} is read-only and has no combined_meta.json, which experanto "
                    "writes there. For training, open the session once as its owner."
                )
            if other := next(
                (file for name, file in files.items() if len(name) != _TRIAL_DIGITS), None
            ):
                self.session.notes.append(
                    f"experanto leaves out {other}, and any trial whose name has not five digits. "
                    f"Rename them and their data, or list them in {index}."
                )
            for name, file in files.items():
                if len(name) == _TRIAL_DIGITS:
                    yield file, name, self._of_a_trial(file, self._read(file))
            return
        combined = schema.load(index, json.loads)
        for name, file in files.items():
            if self._differs(file, combined.get(name)):
                self.session.notes.append(
                    f"{index} differs from {file.name}. experanto reads only that index and never "
                    "refreshes it, so it was measured. Delete it to use the trials' files."
                )
                break
        for name, raw in combined.items():
            yield files.get(name, index), name, self._of_a_trial(index, raw)

    @staticmethod
    def _differs(file: Path, indexed: Any) -> bool:
        """Say whether a trial's file means something other than its entry in the index.

        JSON has no dates, and keys come in any order. A file that cannot be read does no harm
        beside an index.
        """
        with suppress(UserError, TypeError):
            own = json.dumps(schema.load(file, schema.parse_yaml), default=str)
            return _parsed(own) != _parsed(json.dumps(indexed))
        return False

    def _screen(self, by_name: bool) -> Device:
        """Describe a screen, and check that its trials and its timestamps agree."""
        stamps = self.folder / "timestamps.npy"
        times = self._array(stamps)
        if (
            times.ndim != 1
            or not times.size
            or times.dtype.kind not in "fiu"
            or not (times[1:] >= times[:-1]).all()
        ):
            raise _damaged(stamps, "is not one row of ascending times")
        firsts, labels, stored, frames, encoded = [], [], [], 0, False
        sizes: dict[tuple[int, ...], None] = {}
        shared: dict[str, tuple[Any, ...]] = {}
        for file, name, meta in self._trials():
            video = str(meta.get("modality")).lower() == "video"
            require(meta, ["modality", "image_size", "first_frame_idx"], file)
            require(meta, ["num_frames"] if video else [], file)
            if meta["first_frame_idx"] != frames:
                self.session.notes.append(
                    f"{file} starts at frame {meta['first_frame_idx']:,}, and the trials before it "
                    f"have {frames:,}. A trial's file is missing, or num_frames is wrong before it."
                )
            length = meta["num_frames"] if video else 1
            label = tuple("blank" if meta.get(key) is None else meta[key] for key in LABELS)
            labels.append(shared.setdefault(repr(label), label))
            firsts.append(meta["first_frame_idx"])
            stored.append(length * math.prod(meta["image_size"]))
            with self.noting():
                stored[-1] = self._trial(file, name, meta, length, by_name) or stored[-1]
            sizes[tuple(meta["image_size"])] = None
            frames, encoded = firsts[-1] + length, encoded or bool(meta.get("encoded"))
        if len(times) - frames not in (0, 1) or not firsts:  # one more may close the last frame
            self.session.notes.append(
                f"{stamps} has {len(times):,} timestamps, and the {len(firsts):,} trials in "
                f"{self.folder / 'meta'} have {frames:,} frames. The last trials are missing, or "
                "the timestamps are another recording's."
            )
        if not firsts:
            return Device("custom")
        return Device(
            "encoded" if encoded else "screen",
            float(times[0]),
            float(times[-1]),
            shape=next(iter(sizes)),
            nbytes=sum(stored),
            longest=max(stored),
            mixed=len(sizes) > 1,
            onsets=np.array(
                times[np.minimum(np.array(firsts, float), len(times) - 1).astype(int)], float
            ),
            labels=tuple(labels),
        )

    def _trial(
        self, file: Path, name: str, meta: dict[str, Any], frames: int, by_name: bool
    ) -> int | None:
        """Check a trial's data file, and return its bytes in memory, or None if it is encoded."""
        modality = str(meta["modality"]).lower()
        if modality in ("blank", "invalid"):
            return _FLOAT32_BYTES * math.prod(meta["image_size"])
        if modality not in ("video", "image"):
            raise UserError(
                f"{file}: no modality {modality}. Write video, image, blank or invalid."
            )
        require(meta, ["stimulus_name"] if by_name else [], file)
        stem = meta["stimulus_name"] if by_name else name
        data = self.folder / "data" / f"{stem}{meta.get('file_format') or '.npy'}"
        if meta.get("encoded") or data.suffix != ".npy":
            self.session.encoded = self.session.encoded or self._find(data)
            return None
        array = self._array(data)
        if modality == "video" and array.shape[:1] < (max(1, frames),):
            raise _damaged(data, f"has the shape {array.shape}, and {file} says {frames} frames")
        return array.nbytes
