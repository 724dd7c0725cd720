"""Wrong output and errors, planted in the bundled library."""

import pytest

from loaderbench.gate import answer
from loaderbench.gate.answer.render import markdown
from loaderbench.gate.instruments.output import OutputInstrument
from tests.support.planting import (
    EPOCH_END,
    GET_ITEM,
    IN_WORKER,
    INTERVAL,
    LINEAR,
    NEAREST,
    SCREEN,
    SESSIONS,
    SHIFTED,
    SPIKES,
    WORKERS,
    before,
    stopped,
)

# The module, the text and what it becomes, the case, and what the report must say.
OUTPUT = {
    "forgotten start": (
        "interpolators", "times - self.start_time\n", "times - 0.0\n", NEAREST,
        "wrong output for a start time other than 0",
    ),
    "trial boundary": (
        "interpolators", "trials[:-1]).nonzero()[0] + 1", "trials[:-1]).nonzero()[0][:0]", SCREEN,
        "a trial boundary",
    ),
    "blank": ("trials", 'self.meta["interleave_value"]', "0", SCREEN, "a blank"),
    "NaNs": (
        "interpolators", "if not finite and not self.keep_nans", "if False", LINEAR,
        "NaNs",
    ),
    "shifted NaNs": (
        "interpolators", "bool(np.isfinite(out.max(initial=0)))", "True", SHIFTED, "NaNs",
    ),
    "last sample": (
        "interpolators", "self.n_timestamps - 1, out=rows", "self.n_timestamps - 2, out=rows",
        NEAREST, "the exact end time",
    ),
    "closed interval": (
        "interpolators", "(times < end)", "(times <= end)", INTERVAL, "the stored times themselves",
    ),
    "empty query": (
        "interpolators", "np.empty((0, self.n_signals))", "np.empty(0)", SPIKES, "an empty query",
    ),
    "default": (
        "interpolators", "window: float = 0.3", "window: float = 0.31", SPIKES, "for query 1",
    ),
    "reused buffer": (
        "interpolators", "out = np.empty((len(times), *self.size), np.float32)",
        "out = vars(self).setdefault(str(len(times)), np.empty((len(times), *self.size), 'f'))",
        SCREEN, "two queries in a row",
    ),
    "only in workers": (
        "datasets", *before(GET_ITEM, f"index = 0 if {IN_WORKER} else index"), WORKERS,
        "a whole epoch",
    ),
    "short epoch": (
        "utils", "range(self.max_batches)", "range(self.max_batches - 1)", SESSIONS,
        "a whole epoch",
    ),
}  # fmt: skip
FAILURE = {
    "end of an epoch": (
        "utils", "yield key, next(batches)\n",
        "yield key, next(batches)\n        next(iter([]))\n", EPOCH_END,
        "RuntimeError: generator raised StopIteration",
    ),
    "empty query": (
        "interpolators", "        if not len(times):\n            return out\n", "", SCREEN,
        "IndexError: index 0 is out of bounds for axis 0 with size 0 (at refanto/interpolators.py:",
    ),
    "in a worker": (
        "datasets", *before(GET_ITEM, f"assert not {IN_WORKER}"), WORKERS, "in __getitem__",
    ),
}  # fmt: skip
FAULTS = [
    pytest.param(kind, *fault, id=f"{kind}: {name}")
    for kind, faults in {"output": OUTPUT, "failure": FAILURE}.items()
    for name, fault in faults.items()
]


@pytest.mark.parametrize(("kind", "module", "old", "new", "name", "words"), FAULTS)
def test_a_wrong_output_or_an_error_is_stopped(
    gate, edit, only, kind, module, old, new, name, words
):
    only(OutputInstrument)
    edit(module, old, new)
    assert words in stopped(gate, name, kind)


def test_a_change_to_the_right_answer_is_a_fix(gate, edit, clone, commit, only):
    only(OutputInstrument)
    edit(*OUTPUT["forgotten start"][:3])
    commit(clone)
    names = gate.cases(["Correctness.*sequence nearest"])
    result = gate.compare("HEAD", "HEAD~", [*names, NEAREST], timing=False)
    assert result.exit_code() == 0
    assert [case.right for case in result.cases] == ["head"] * 2
    assert "fixes 2" in answer.of(result)
    assert "The base was wrong" in markdown(result)
