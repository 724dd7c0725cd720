"""From the paths that a user typed to checked sessions, which the library cannot change."""

import os
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.workloads.sizing import Device
from loaderbench.errors import UserError
from loaderbench.folders import cache_root, expanded, home, scratch_folder
from loaderbench.gate.sides import read_only
from loaderbench.recordings import config as configuration
from loaderbench.recordings import overlay
from loaderbench.recordings.data import Lab
from loaderbench.recordings.session import SurveyedSession, items, too_short, unknown_tier
from loaderbench.recordings.spelling import Spellings
from loaderbench.recordings.survey import device_folders, survey
from loaderbench.schema import nearest
from loaderbench.units import plural

MOST_SESSIONS = 1000  # People train on a few hundred, so more suggests the wrong folder
MOST_NOTES = 10  # that are shown, so that they do not bury the report


@contextmanager
def prepared(paths: Sequence[Path], config_file: Path | None = None) -> Iterator[Lab]:
    """Check the sessions and the configuration, and yield them as a Lab.

    An error that is raised within `with` gains our notes on them, which may explain it.
    """
    sessions, config, notes = checked(paths, config_file)
    with scratch_folder() as scratch:
        code = [Path.cwd(), *([expanded(config_file).absolute().parent] if config_file else [])]
        try:
            yield Lab(sessions, scratch, Path.cwd(), config, notes, code)
        except UserError as error:
            text = str(error)
            raise UserError("\nNote: ".join([text, *(n for n in notes if n not in text)])) from None
        finally:
            overlay.remove()


def protect(lab: Lab, file: Path | None = None, folder: Path | None = None) -> None:
    """Have the kernel refuse every write to the recordings, by this process and its children.

    The command may still write `file` and `folder`.
    """
    ours = file, folder, lab.scratch, cache_root(), home()
    written = [path.resolve() for path in ours if path]
    own = {path for session in lab.surveyed for path in _to_protect(session, written)}
    own = {path for path in own if own.isdisjoint(path.parents)}
    if read_only.mount_read_only(sorted(own)):
        return
    if not read_only.can_lock(own):
        lab.notes.append(
            "The kernel cannot keep the library from writing into your recordings here. That takes "
            "user namespaces, or Landlock and recordings outside /dev/shm. What the library adds "
            "through Python's file functions still goes to a temporary folder."
        )
        return
    # Any of these may lie in a folder above a recording, where nothing can be made afterwards.
    temporary = lab.scratch / "t"
    for needed in filter(None, [temporary, cache_root(), folder]):
        needed.mkdir(parents=True, exist_ok=True)
    if file:
        file.touch()
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    read_only.lock(own)


def _to_protect(session: SurveyedSession, written: Sequence[Path]) -> list[Path]:
    """List the paths of a session to make read-only.

    Where the command has to write into one of its folders, only the recorded data there is listed.
    """
    recorded = [entry.resolve() for entry in session.folder.iterdir() if _is_recorded(entry)]
    free = (one for one in session.folders() if not any(p.is_relative_to(one) for p in written))
    return [*recorded, *free]


def _is_recorded(entry: Path) -> bool:
    """Say whether an entry of a session's folder is a device or the session's metadata."""
    return entry.name == "meta.json" or os.path.exists(entry / "meta.yml")


def _misread(sessions: Sequence[SurveyedSession]) -> Iterator[str]:
    """Yield one note for each key that the library would misread, however many files have it."""
    by_problem = defaultdict[str, list[tuple[Path, str]]](list)
    for session in sessions:
        for file, key, problem in session.misread:
            by_problem[key].append((file, problem))
    for (file, problem), *others in by_problem.values():
        more = f" The same holds for {plural(len(others), 'more file')}." if others else ""
        yield f"{file}: {problem}{more}"


def checked(
    paths: Sequence[Path], config_file: Path | None
) -> tuple[list[SurveyedSession], dict[str, Any], list[str]]:
    """Survey the sessions. Return them, the completed configuration, and notes for the user."""
    notes: list[str] = []
    config, spellings = (
        configuration.read(expanded(config_file), notes) if config_file else ({}, Spellings())
    )
    devices = config.get("dataset", {}).get("modality_config") or None
    sessions = []
    for typed in session_folders(paths):
        sessions.append(_surveyed(_absolute(typed), devices))
        sessions[-1].path = spellings.of(typed)
    notes += filter(None, [spellings.unmatched([session.path for session in sessions])])
    config = configuration.completed(config, sessions)
    used = config["dataset"]["modality_config"].keys()
    if not devices and (unused := {name for one in sessions for name in one.devices} - used):
        notes.append(
            f"These devices are not loaded, as their modality is not experanto's or some sessions "
            f"lack them: {', '.join(sorted(unused))}. To load them, name them in a --config."
        )
    notes += _misread(sessions)
    notes += [note for session in sessions for note in session.notes]
    notes += filter(None, (unknown_tier(one, config) for one in sessions))
    notes += filter(None, (too_short(one, config, items(one, config)) for one in sessions))
    if len(notes) > MOST_NOTES:
        notes[MOST_NOTES:] = [f"There are {len(notes) - MOST_NOTES:,} more such notes."]
    return sessions, config, notes


def session_folders(paths: Sequence[Path]) -> list[Path]:
    """List the sessions that `paths` name, directly or as their folder, in the user's spelling."""
    found: dict[Path, Path] = {}
    for path in paths:
        typed = expanded(path)
        folder = _absolute(typed)
        if not folder.is_dir():
            raise UserError(
                f"there is no folder {folder}. All that follows --data, up to the next option, "
                "must be sessions."
            )
        members = [typed]
        if not device_folders(folder):
            inside = (one for one in sorted(typed.iterdir()) if not one.name.startswith("."))
            readable = (one for one in inside if one.is_dir() and os.access(one, os.R_OK))
            members = [one for one in readable if device_folders(one)]
        if not members:
            raise UserError(
                f"{folder} is not a session. Name a folder that holds screen/meta.yml and the "
                "other devices, or a folder of such sessions."
            )
        found |= {member.resolve(): member for member in members}
        if len(found) > MOST_SESSIONS:
            raise UserError(f"these are more than {MOST_SESSIONS:,} sessions. Name fewer.")
    return list(found.values())


def _absolute(path: Path) -> Path:
    """Make a path absolute. Links are resolved only if it has `..`, whose meaning they change."""
    return path.resolve() if ".." in path.parts else path.absolute()


def _surveyed(folder: Path, devices: dict[str, Any] | None) -> SurveyedSession:
    """Survey a session, and note what it lacks for the `devices` of a modality_config."""
    session = survey(folder, devices)
    for name, options in (devices or {"screen": {}}).items():
        if name in session.devices:
            normalized = (options.get("transforms") or {}).get("normalization")
            if normalized and (file := session.missing_statistics(name)):
                session.notes.append(f"{file} is missing. Add it, or do not normalize {name}.")
        elif "_target_" in (options.get("interpolation") or {}) and (folder / name).is_dir():
            session.devices[name] = Device("custom")
        elif (folder / name).is_dir() or name == "screen":
            session.notes.append(f"{folder / name / 'meta.yml'} is missing. The loader needs it.")
        else:
            meant = nearest(name, device_folders(folder).keys() - (devices or {}).keys())
            question = f" Did you mean {meant}?" if meant else ""
            if _composed(name) in map(_composed, device_folders(folder)):
                question = " Its folder spells the accents another way, as macOS does. Rename it."
            session.notes.append(f"{folder} has no {name}, so the library leaves it out.{question}")
    return session


def _composed(name: str) -> str:
    """Spell a name's accents in Unicode's composed form, so that two spellings compare equal."""
    return unicodedata.normalize("NFC", name)
