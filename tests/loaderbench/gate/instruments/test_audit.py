import numpy as np
import pytest

from loaderbench.gate.instruments.audit import outcome
from loaderbench.output.differences import Rounding
from loaderbench.output.outputs import Output

RIGHT = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    "value, state",
    [
        ({"a": RIGHT}, "right"),
        ({"a": RIGHT + 1}, "wrong"),
        ({"a": RIGHT.astype(float) + 1, "b": 0}, "wrong"),
        ({"a": RIGHT.astype(float)}, "unlike"),
        ({"a": RIGHT[:3]}, "unlike"),
        (({"a": RIGHT}, True), "unlike"),
    ],
)
def test_other_values_are_wrong_and_another_form_is_not(value, state):
    assert outcome(Output.of(value), Output.of({"a": RIGHT}), Rounding("float32")).state == state


def test_without_an_oracles_answer_a_check_only_returns_or_raises():
    assert outcome(Output.of(RIGHT), Output(error="it refuses"), "").state == "returns"
    assert outcome(Output(error="KeyError"), Output(), "") == ("raises", "KeyError")
