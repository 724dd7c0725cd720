"""Counting the work of one call."""

import sys

from loaderbench import counts
from loaderbench.operation import Operation


def test_counting_gives_up_beyond_a_number_of_calls(monkeypatch):
    monkeypatch.setattr(counts, "is_alone", lambda: True)  # pytest-xdist has threads
    hooked = []

    def many():
        for number in range(100):
            abs(number)
        hooked.append(sys.getprofile() is not None)

    assert counts.work(Operation(many), "/", most_calls=1000).calls > 100
    assert counts.work(Operation(many), "/", most_calls=50) is None
    assert hooked == [False, True, False, False]
