"""The ledger keeps what the recorder has seen, in memory that does not grow with the calls.

In a first run that is one hash for each site. Where those differ between the sides, a further run
writes the snapshots themselves into a transcript.
"""

import hashlib
import os
import resource
import signal
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil

from loaderbench.gate.calls.rewriting import Site
from loaderbench.gate.calls.transcript import Entry, Transcript
from loaderbench.output.snapshots import Camera

# These stand for a result that is an iterator, for its end, and for an error.
ITERATOR, END, RAISES = "\0an iterator", "\0the end", "\0raises"

# A loop may hand one large object to each of a million calls. So each site may spend only so much
# on reading a part: an amount at the start, and more with each call. The unit is a snapshot's cost.
ALLOWANCE = {"result": (300_000_000, 20_000), "state": (20_000_000, 2000)}
LAST = -1  # the number of the entry for a state that is read at the end, as its last call was not
ASKING_SECONDS = 10  # for which an object may answer, since a property may compute anything
ASKING_BYTES = 2**31  # that it may allocate


@dataclass(frozen=True)
class SiteSummary:
    """What all the calls at one site came to."""

    text: str
    where: str
    digest: str  # empty if changed code ran in another package's call, which was not recorded
    probes: list[int]  # that fired in calls whose result was read
    is_pending: bool  # part of a result had yet to be computed
    is_used: bool  # a later call took a result, or an item of it
    at_import: bool


@dataclass
class _Account:
    """The running totals of one site."""

    at_import: bool
    calls: int = 0
    items: int = 0  # that were taken from the iterators which its calls returned
    hash: Any = None
    probes: set[int] = field(default_factory=set)
    spent: Counter[str] = field(default_factory=Counter)
    unread_state: Any = None
    is_pending: bool = False
    is_used: bool = False
    latest: tuple[int, type] | None = None  # the identity of its last result


class Ledger:
    """Takes the snapshots of each recorded call, and sums them up by site."""

    def __init__(
        self,
        sites: Mapping[str, Site],
        is_the_librarys: Callable[[type], bool],
        folders: Collection[str],
    ) -> None:
        self._sites, self._is_the_librarys = sites, is_the_librarys
        self._accounts: dict[str, _Account] = {}
        self._makers: dict[tuple[int, type], _Account] = {}  # by the identity of a last result
        self._transcript: Transcript | None = None
        self._asked: Collection[Entry] = ()
        self.wanted: Collection[str] = ()  # the only sites that a transcript is made of
        self.is_importing, self.allowance = True, ALLOWANCE
        self._folders: set[str] = set()
        self.leave_out(folders)

    def leave_out(self, folders: Collection[str]) -> None:
        """Keep the names of these folders out of the snapshots too."""
        self._folders.update(folders)
        self._camera = Camera(self._is_the_librarys, self._folders, hashes=not self._transcript)

    def transcribe(self, file: str, sites: Collection[str], asked: Collection[Entry]) -> None:
        """Write the snapshots of these sites into a file. If any are `asked`, write only those."""
        self._transcript, self.wanted, self._asked = Transcript(file), sites, asked
        self.leave_out(())

    def add(
        self,
        key: str,
        result: Any,
        probes: list[int],
        state: Mapping[str, Any] | None = None,
        printed: Any = (),
        files: Mapping[str, Any] | None = None,
    ) -> int:
        """Add one call, and return its number at this site."""
        account = self._account(key)
        call, account.calls = account.calls, account.calls + 1
        if self._transcript and key not in self.wanted:
            return call
        if self._read(account, Entry(key, call, "result"), result, "result"):
            account.probes.update(probes)
        account.is_pending |= result is ITERATOR
        if state:
            is_read = self._read(account, Entry(key, call, "state"), state, "state")
            account.unread_state = None if is_read else state
        for part, effect in ("printed", printed), ("files", files):
            if effect:
                self._read(account, Entry(key, call, part), effect, "result")
        self._makers.pop(account.latest or (0, object), None)
        account.latest = id(result), type(result)
        self._makers[account.latest] = account
        return call

    def add_item(self, key: str, call: int, position: int, item: Any, probes: list[int]) -> None:
        """Add an item of the iterator that a call has returned, with the effects of taking it."""
        account = self._account(key)
        account.is_used = True
        account.items += 1
        is_wanted = not self._transcript or key in self.wanted
        if is_wanted and self._read(account, Entry(key, call, "item", position), item, "result"):
            account.probes.update(probes)

    def ask_for(self, key: str, probes: list[int]) -> None:
        """Note that changed code has run at a site whose calls are not recorded."""
        self._account(key).probes.update(probes)

    def use(self, *operands: Any) -> None:
        """Note the earlier results among a call's operands."""
        for operand in operands:
            if maker := self._makers.get((id(operand), type(operand))):
                maker.is_used = True

    def mark_used(self, key: str) -> None:
        self._account(key).is_used = True

    def close(self) -> dict[str, SiteSummary]:
        """Read the states that are still unread, and sum the sites up in the order of use."""
        found = {}
        for key, account in self._accounts.items():
            if account.unread_state:
                self._read(account, Entry(key, LAST, "state"), account.unread_state, None)
            site, digest = self._sites[key], account.hash.hexdigest() if account.hash else ""
            flags = account.is_pending, account.is_used, account.at_import
            found[key] = SiteSummary(site.text, site.where, digest, sorted(account.probes), *flags)
        if self._transcript:
            self._transcript.close()
        self._accounts, self._makers, self._transcript = {}, {}, None
        return found

    def _account(self, key: str) -> _Account:
        if key not in self._accounts:
            self._accounts[key] = _Account(self.is_importing)
        return self._accounts[key]

    def _read(self, account: _Account, entry: Entry, value: Any, allowance: str | None) -> bool:
        """Take a snapshot unless the allowance is spent, and tell whether the value was read."""
        if allowance:
            at_first, each_time = self.allowance[allowance]
            times = account.calls + account.items
            if account.spent[allowance] > at_first + each_time * times:
                return False
        snapshot = self._camera.take(value)
        account.spent[allowance or ""] += snapshot.cost
        account.is_pending |= snapshot.is_pending and entry.part != "state"
        if not self._transcript:
            account.hash = account.hash or hashlib.sha1()
            account.hash.update(f"{entry.call}{entry.part}".encode() + snapshot.content)
        elif entry in self._asked:
            self._transcript.add(entry, self._answer_of(value))
        elif not self._asked:
            self._transcript.add(entry, snapshot.content)
        return bool(snapshot.content)

    def _answer_of(self, value: Any) -> bytes:
        """Take a snapshot that asks. A copy of this process does so, as it runs the library."""
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                signal.alarm(ASKING_SECONDS)
                limit = psutil.Process().memory_info().vms + ASKING_BYTES
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
                camera = Camera(self._is_the_librarys, self._folders, asks=True)
                with open(writing, "wb") as pipe:
                    pipe.write(camera.take(value).content)
            finally:
                os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            content = pipe.read()
        os.waitpid(child, 0)
        return content
