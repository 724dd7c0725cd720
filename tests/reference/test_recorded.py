"""The bundled library gives what experanto 09fd691 gave. record.py says how that was recorded."""

import json

import pytest

from tests.reference import record

RECORDED = json.loads(record.RECORDED.read_text())["cases"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    record.write_recordings(folder)
    return folder


def roughly(tree, tolerance):
    if isinstance(tree, dict):
        return {key: roughly(inner, tolerance) for key, inner in tree.items()}
    layout, *means = tree
    return [layout, *(pytest.approx(mean, rel=tolerance, abs=tolerance) for mean in means)]


@pytest.mark.parametrize("name", record.CASES)
def test_output_is_experantos_and_the_recording_is_left_alone(name, root):
    before = set(root.rglob("*"))
    found = record.summary(record.CASES[name]("reference.refanto", root, dict))
    # Only fractional rescaling sums float32 in an order of its own.
    tolerance = 1e-6 if name == "screen by fractions" else 1e-9
    assert found == roughly(RECORDED[name], tolerance)
    assert set(root.rglob("*")) == before
