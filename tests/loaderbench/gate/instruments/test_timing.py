"""The clock by which two sides are compared."""

import os

import pytest

from loaderbench.gate.instruments import timing
from loaderbench.gate.instruments.timing import Turn


def test_both_sides_get_the_wall_clock_if_either_waits():
    class Answering:
        pid = os.getpid()

        def __init__(self, *turn):
            self.call = lambda *_: Turn(*turn)

    def ratio(*forks):
        return timing._take_turns(forks, forks, 1, 1, 0, parallel=False).ratio

    assert ratio(Answering(3, 1), Answering(9, 2)) == pytest.approx(2)
    assert ratio(Answering(3, 1), Answering(3, None)) == pytest.approx(1)
