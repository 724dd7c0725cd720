"""One file holds the cached results of a whole job. Records are added, and never changed.

The file begins with a table that every process maps: some totals, an account for each function,
and the buckets of a hash table. A bucket points to its latest record, and that to the one before.
A record is entered in its bucket only after it was written whole, so neither a full disk nor a
killed process can leave half of one to be found, and a reader needs no lock. Nor does it need one
to count its hits, since each living process has a row of counters to itself.
"""

import mmap
import os
import shutil
import struct
import sys
import tempfile
import threading
from contextlib import suppress
from typing import NamedTuple

from loaderbench.loaders.cache import CacheError
from loaderbench.loaders.cache.job import shared_file
from loaderbench.memory import available_memory

if sys.platform == "linux":  # the reports import this module on any system
    import fcntl

KEY_BYTES = 16  # of a hash, so that two keys of a job never agree by chance
_SAFE_SHARE = 0.5  # of the free memory and of the free disk. The rest is for the training
_BUCKETS = 2**18  # which take 2 MB, and keep the chains at five records for ImageNet
_ACCOUNTS = 256  # functions that are counted apart. Any more share the last account
_NAME_BYTES = 200  # of a function's name, which is more than a line of a report has
_ROWS = 512  # processes at a time that count their hits apart. Any more may lose a few counts

# Places in the table, in words of 8 bytes.
_END, _DEFAULT_LIMIT, _FIRST_ACCOUNT = range(3)
_MISSES, _ENTRIES, _SIZE, _LEFT_OUT, _LIMIT, _NAME = range(6)  # within an account
_ACCOUNT_WORDS = _NAME + _NAME_BYTES // 8
_FIRST_ROW = _FIRST_ACCOUNT + _ACCOUNTS * _ACCOUNT_WORDS
_FIRST_BUCKET = _FIRST_ROW + _ROWS * _ACCOUNTS
_TABLE_BYTES = 8 * (_FIRST_BUCKET + _BUCKETS)
_RECORD = struct.Struct(f"{KEY_BYTES}sqqq")  # key, the record before it, stamp, and length
_FIRST_READ = 1024  # bytes of a record that are read with its head, which is all of a small one
_NO_LIMIT = -1


class AccountTotals(NamedTuple):
    """What the processes of a job have counted for one function."""

    name: str
    hits: int
    misses: int
    entries: int
    size: int  # bytes
    left_out: int  # results that did not fit


def default_limit() -> int:
    """Return the bytes that a new store may take: a safe share of the free memory and disk."""
    return int(_SAFE_SHARE * min(available_memory(), shutil.disk_usage(tempfile.gettempdir()).free))


class SharedStore:
    """This process's view of the job's file. An account is given by its number."""

    def __init__(self) -> None:
        self._file = shared_file(_prepare)
        self._table = mmap.mmap(self._file, _TABLE_BYTES)
        self._words = memoryview(self._table).cast("q")
        self._begin_process()
        os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._turn, self._row = _Turn(self._file), 0

    def account(self, name: str, limit: int | None) -> int:
        """Return the account for a function's name and its limit in bytes, and open it if new."""
        wanted = name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")
        limit = _NO_LIMIT if limit is None else limit
        with self._turn:
            for account in range(_ACCOUNTS):
                place, own_limit = _place_of_name(account), _start_of(account) + _LIMIT
                if not any(self._table[place]):
                    self._words[own_limit], self._table[place] = limit, wanted
                if (self._table[place], self._words[own_limit]) == (wanted, limit):
                    break
        return account

    def get(self, key: bytes) -> tuple[bytes, int] | None:
        """Return the content of a key's record and the stamp that its writer gave it, or None."""
        start = self._words[_bucket_of(key)]
        while start:
            first = os.pread(self._file, _FIRST_READ, start)
            other, before, stamp, length = _RECORD.unpack_from(first)
            if other == key:
                if _RECORD.size + length <= _FIRST_READ:
                    return first[_RECORD.size : _RECORD.size + length], stamp
                return os.pread(self._file, length, start + _RECORD.size), stamp
            start = before
        return None

    def count_hit(self, account: int) -> int:
        """Count a hit. Return its number in this process and those that had its row before."""
        counter = (self._row or self._take_a_row()) + account
        number = self._words[counter] = self._words[counter] + 1
        return number

    def _take_a_row(self) -> int:
        """Lock the first free row of counters, for as long as this process lives."""
        for row in range(_FIRST_ROW, _FIRST_BUCKET, _ACCOUNTS):
            with suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
                break
        self._row = row
        return row

    def put(self, key: bytes, content: bytes, stamp: int, account: int) -> None:
        """Count a miss and keep its record, unless the key has one or there is no room for it."""
        words, own, size = self._words, _start_of(account), _RECORD.size + len(content)
        with self._turn:
            words[own + _MISSES] += 1
            if self.get(key):
                return
            if (limit := words[own + _LIMIT]) == _NO_LIMIT:
                room = words[_DEFAULT_LIMIT] - (words[_END] - _TABLE_BYTES)
            else:
                room = limit - words[own + _SIZE]
            if size <= room and self._append(key, content, stamp):
                words[own + _ENTRIES] += 1
                words[own + _SIZE] += size
            else:
                words[own + _LEFT_OUT] += 1

    def agreed(self, key: bytes, proposal: bytes) -> bytes:
        """Return the first value that any process has proposed for a key."""
        with self._turn:
            if found := self.get(key):
                return found[0]
            self._append(key, proposal, 0)
            return proposal

    def totals(self) -> list[AccountTotals]:
        """List the totals of every function that was called."""
        found = []
        for account in range(_ACCOUNTS):
            own = _start_of(account)
            if any(counts := self._words[own : own + _LIMIT].tolist()):
                name = self._table[_place_of_name(account)].rstrip(b"\0").decode(errors="replace")
                hits = sum(self._words[_FIRST_ROW + account : _FIRST_BUCKET : _ACCOUNTS])
                found.append(AccountTotals(name, hits, *counts))
        return found

    def _append(self, key: bytes, content: bytes, stamp: int) -> bool:
        """Write a record and enter it in its bucket. Return False if the disk did not take it."""
        words, bucket, size = self._words, _bucket_of(key), _RECORD.size + len(content)
        start, head = words[_END], _RECORD.pack(key, words[bucket], stamp, len(content))
        try:
            if os.pwritev(self._file, [head, content], start) < size:
                return False
        except OSError:
            return False
        words[_END] = start + size
        words[bucket] = start
        return True


class _Turn:
    """A lock among threads and processes. The kernel releases it if its holder is killed."""

    def __init__(self, file: int) -> None:
        self._file, self._among_threads = file, threading.Lock()

    def __enter__(self) -> None:
        self._among_threads.acquire()
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1)
        except BaseException:
            self._among_threads.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1)
        finally:
            self._among_threads.release()


def _prepare(file: int) -> None:
    """Write the table of a new file. Its blocks are taken now, while a full disk is an error."""
    os.posix_fallocate(file, 0, _TABLE_BYTES)
    os.pwrite(file, struct.pack("qq", _TABLE_BYTES, default_limit()), 0)


def _bucket_of(key: bytes) -> int:
    return _FIRST_BUCKET + int.from_bytes(key[:4], "little") % _BUCKETS


def _start_of(account: int) -> int:
    return _FIRST_ACCOUNT + account * _ACCOUNT_WORDS


def _place_of_name(account: int) -> slice:
    return slice(8 * (_start_of(account) + _NAME), 8 * _start_of(account + 1))


_store: SharedStore | None = None
_opening = threading.Lock()


def of_the_job() -> SharedStore:
    """Return the job's store. Call this before workers start, so that it outlasts them."""
    global _store
    if _store is None:
        if sys.platform != "linux":
            raise CacheError("the cache needs Linux. Leave out `cached` and --cache.")
        try:
            with _opening:
                _store = _store or SharedStore()
        except OSError as error:
            raise CacheError(
                f"cannot make the cache's file: {error}. Set TMPDIR to a local folder with room."
            ) from None
    return _store


def totals() -> list[AccountTotals]:
    """List the job's totals, or none if this process does not use the store."""
    return _store.totals() if _store else []


def is_open() -> bool:
    return _store is not None
