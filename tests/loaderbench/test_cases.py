"""What a case says of itself."""

import pytest

from loaderbench.cases import Case, measured_in


@pytest.mark.parametrize(
    "unit, found",
    [
        ("seconds", ("time", 1)),
        ("µs", ("time", 1e-6)),
        ("ms/row", ("time", 1e-3)),
        ("Seconds per call", ("time", 1)),
        ("Mb", ("size", 1e6)),
        ("KiB", ("size", 1024)),
        *((unit, None) for unit in ["MB/s", "rows per second", "unit", "items", "", "%", "s/s"]),
    ],
)
def test_a_unit_says_whether_a_value_is_a_measure(unit, found):
    assert measured_in(unit) == found
    assert Case("track_it", unit=unit).is_measure == bool(found)
    assert not Case("time_it", unit=unit, type="time").is_measure
