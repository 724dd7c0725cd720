"""The path that training gives the library for a session, of the many that lead to its folder.

A lab's filter may hold a table that is keyed by that path, and finds nothing under another.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from loaderbench.errors import UserError


class Spellings:
    """The folders that a configuration names, and how it spells each."""

    def __init__(self, in_dataset: Sequence[str] = (), elsewhere: Sequence[str] = ()) -> None:
        """Take the keys and the texts of the section `dataset`, and those of the whole file."""
        self._in_dataset = list(dict.fromkeys(in_dataset))
        # The best evidence comes first. A bare word may be a folder's name only by chance, and a
        # path serves a table that is keyed by that name too.
        paths = ([text for text in texts if os.sep in text] for texts in (in_dataset, elsewhere))
        self._by_folder = [_by_folder(texts) for texts in (*paths, self._in_dataset)]

    def of(self, typed: Path) -> str:
        """Return the configuration's spelling of this session's path, or else the user's."""
        folder = typed.resolve()
        spelt = (texts[folder] for texts in self._by_folder if folder in texts)
        found = next(spelt, [str(typed)])
        if len(set(map(Path, found))) == 1:
            return found[0]
        if same := [text for text in found if Path(text) == typed]:
            return same[0]
        raise UserError(
            f"the configuration spells the session {typed} in several ways: {', '.join(found)}. "
            "Give --data the one that your training script gives the library."
        )

    def unmatched(self, paths: Sequence[str]) -> str | None:
        """Return a note if the dataset names one of these sessions, but in another folder."""
        named = self._by_folder[-1]
        unnamed = {Path(path).name: path for path in paths if Path(path).resolve() not in named}
        for text in self._in_dataset:
            if os.sep in text and (path := unnamed.get(Path(text).name)):
                return (
                    f"The configuration names {text}, which is not the session {path}. If a filter "
                    "looks sessions up by their paths, it finds nothing for this one. Correct that "
                    "path, or run the command in the folder where training runs."
                )
        return None


def _by_folder(texts: Sequence[str]) -> dict[Path, list[str]]:
    """Group the texts that name a folder by the real path of that folder."""
    found: dict[Path, list[str]] = {}
    for text in dict.fromkeys(folder for one in texts for folder in _sessions_in(one)):
        found.setdefault(Path(text).resolve(), []).append(text)
    return found


def _sessions_in(text: str) -> Iterator[str]:
    """Yield the folder that a text names, and the one above it if the text names a device."""
    if os.path.isdir(text) and Path(text).name not in ("", ".."):
        yield text
        above = os.path.dirname(text.rstrip(os.sep))
        if above and os.path.exists(os.path.join(text, "meta.yml")):
            yield above
