import json
from pathlib import Path

import pytest

from loaderbench import memory
from loaderbench.memory import Need, ProcessMemory

MB = 10**6
FIELDS = "anonymous", "shared", "below_peak", "pss", "private_dirty", "private_anonymous"
GAINS = f"""
import json, mmap
from loaderbench.memory import ProcessMemory

def read():
    return [getattr(ProcessMemory(), field) for field in {FIELDS}]

def written(megabytes, flags):
    block = mmap.mmap(-1, megabytes * {MB}, flags)
    for page in range(0, len(block), mmap.PAGESIZE):
        block[page] = 1
    return block

read()
before = read()
kept = written(40, mmap.MAP_PRIVATE), written(20, mmap.MAP_SHARED)
written(10, mmap.MAP_PRIVATE).close()
print(json.dumps([new - old for old, new in zip(before, read())]))
"""


def test_each_field_counts_its_own_kind_of_page(python):
    gains = json.loads(python("-c", GAINS, anew=True).stdout)
    assert gains == pytest.approx([n * MB for n in (40, 20, 10, 60, 60, 40)], abs=3 * MB)


def test_only_what_is_asked_for_is_read_and_only_once(monkeypatch):
    opened, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda file: opened.append(file) or read_bytes(file))
    reading = ProcessMemory()
    assert min(reading.anonymous, reading.shared, reading.below_peak) >= 0
    assert [file.name for file in opened] == ["status"]


@pytest.mark.parametrize(
    "need, limit, said",
    [
        (Need(60 * MB, 10 * MB), None, None),
        (Need(60 * MB, 10 * MB), 50 * MB, "about 70 MB of memory, and the limit is 50 MB"),
        (Need(95 * MB, 10 * MB), None, "about 105 MB of memory, and 100 MB are free"),
        (Need(0, 30 * MB), None, "about 30 MB of /dev/shm, and 20 MB are free"),
        (Need(0, 30 * MB).outside_shm(), None, None),
    ],
)
def test_a_shortfall_names_what_does_not_fit(monkeypatch, need, limit, said):
    monkeypatch.setattr(memory, "available_memory", lambda: 100 * MB)
    monkeypatch.setattr(memory, "available_shm", lambda: 20 * MB)
    assert need.shortfall(limit) == said
