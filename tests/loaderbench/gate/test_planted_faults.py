"""Faults of each kind, planted in the bundled library, and harmless changes beside them."""

import json

import pytest

from loaderbench.gate import answer, bisection
from loaderbench.gate.answer.render import markdown
from loaderbench.gate.instruments import resources
from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.gate.instruments.sampling import SamplingInstrument
from loaderbench.gate.sides import revisions
from loaderbench.git import git

NEAREST = "interpolators.Sequence.time_interpolate('nearest', 'memmap')"
LINEAR = "interpolators.Sequence.time_interpolate('linear', 'memmap')"
SHIFTED = "interpolators.PhaseShifted.time_interpolate('linear', 'memmap')"
SCREEN = "interpolators.Screen.time_interpolate('none', False)"
INTERVAL = "interpolators.TimeInterval.time_interpolate(True)"
SPIKES = "interpolators.Spikes.time_interpolate"
ITEM = "dataloaders.Item.time_item(False)"
WORKERS = "dataloaders.Steady.time_batch('multi_epoch', 2)"
SESSIONS = "dataloaders.Steady.time_batch('multisession', 0)"
EPOCH_END = "dataloaders.EpochEnd.track_errors('multisession')"

GET_ITEM = "        start = round(self._starts[index] * self._ticks)\n"
READ = '        stored = np.load(self.path, mmap_mode="r")\n'
LABELS = "        out = np.zeros((len(times), len(self._labels)), bool)\n"
ITERATOR = "        self.iterator = super().__iter__()\n"
ROOM = "        self.room = torch.empty(10**8, dtype=torch.uint8).share_memory_()\n"
KEEP = "self.__dict__.setdefault('kept', []).append"
IN_WORKER = "torch.utils.data.get_worker_info()"


def before(line, planted):
    return line, f"        {planted}\n{line}"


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
FILE_LEAK = "__import__('os').open(__file__, 0)"  # which takes no memory
SMALL_LEAK = "interpolators", *before(LABELS, f"{KEEP}(times.tolist())")
# The case, its faults, and what the report must say. No fault can stand in for another beside it.
MEMORY = {
    "a peak, a leak and an open file": (
        ITEM,
        [
            ("datasets", *before(GET_ITEM, "np.ones(50_000_000, 'b')")),
            ("datasets", *before(GET_ITEM, f"{KEEP}(np.ones(10**4))")),
            ("trials", *before(READ, FILE_LEAK)),
        ],
        ["peak memory rose", "memory grows by", "open files grow by"],
    ),
    "a peak in workers": (
        WORKERS,
        [("datasets", *before(GET_ITEM, f"{IN_WORKER} and np.ones(50_000_000, 'b')"))],
        ["peak memory rose"],
    ),
    "shared memory": (
        WORKERS,
        [("utils", ITERATOR, ITERATOR + ROOM)],
        ["peak memory rose"],
    ),
    "a leak and an open file in workers": (
        WORKERS,
        [("datasets", *before(GET_ITEM, f"{KEEP}(np.ones(10**5)), {FILE_LEAK}"))],
        ["memory grows by", "open files grow by"],
    ),
    "a small leak": (INTERVAL, [SMALL_LEAK], ["memory grows by"]),
}
FAULTS = [
    pytest.param(kind, *fault, id=f"{kind}: {name}")
    for kind, faults in {"output": OUTPUT, "failure": FAILURE}.items()
    for name, fault in faults.items()
]


def stopped(gate, name, kind):
    """Holds a comparison with no timing to stopping the case, and returns what it says of it."""
    result = gate.compare("HEAD", None, [name], timing=False)
    assert kind in result.cases[0].worse, markdown(result)
    assert result.exit_code() == 1
    assert answer.of(result).startswith("Do not merge")
    assert f"{kind}:{name}" in answer.of(result)
    return "\n".join(answer.details(result.cases[0]))


@pytest.mark.parametrize(("kind", "module", "old", "new", "name", "words"), FAULTS)
def test_a_wrong_output_or_an_error_is_stopped(
    gate, edit, only, kind, module, old, new, name, words
):
    only(OutputInstrument)
    edit(module, old, new)
    assert words in stopped(gate, name, kind)


@pytest.mark.parametrize("fault", MEMORY)
def test_more_memory_or_files_are_stopped(gate, edit, only, monkeypatch, fault):
    only(SamplingInstrument, ResourcesInstrument)
    monkeypatch.setattr(resources, "REPEATS", 1)  # the second is just like the first
    name, edits, phrases = MEMORY[fault]
    for one in edits:
        edit(*one)
    details = stopped(gate, name, "memory")
    assert [words for words in phrases if words not in details] == []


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


def test_more_work_is_shown_and_fails_nothing(gate, edit, only):
    only(OutputInstrument, CountsInstrument)
    edit("trials", READ, READ.replace(', mmap_mode="r"', ""))
    result = gate.compare("HEAD", None, [SCREEN, SPIKES], timing=False)
    screen, spikes = result.cases
    assert result.exit_code() == 0
    assert {"read", "allocated"} <= screen.work_moved().keys()
    assert (spikes.reached, spikes.verdict, spikes.work) == (False, "same", None)


def test_a_heavier_import_shows_in_the_bytes_read(gate, edit, only):
    only(CountsInstrument)
    edit("files", "", "import asyncio, unittest, xml.dom.minidom")
    result = gate.compare("HEAD", None, ["interpolators.Import.time_import"], timing=False)
    before, after = result.cases[0].work_moved()["read"]
    assert after > before + 500_000


@pytest.mark.parametrize("name", [SHIFTED, ITEM, WORKERS])
def test_a_refactoring_has_the_same_output_work_and_memory(gate, edit, name):
    edit(
        "interpolators",
        "return (values, valid) if return_valid else values",
        "return values if not return_valid else (values, valid)",
    )
    [case] = gate.compare("HEAD", None, [name], timing=False).cases
    assert case.checked
    assert not (case.worse)
    assert not (case.work_moved())
    assert not (case.not_comparable)
    assert (case.work is None) == (name == WORKERS)


def test_output_that_varies_on_the_base_is_not_called_changed(gate, edit, clone, commit, only):
    only(OutputInstrument)
    edit("interpolators", *before(LABELS, "times = times + __import__('os').urandom(1)[0] / 255"))
    commit(clone)
    edit("interpolators", "", "UNUSED = 1")
    result = gate.compare("HEAD", None, [INTERVAL], timing=False)
    assert result.exit_code() == 0
    assert "varies from run to run" in result.not_covered[0]


def test_what_no_case_runs_and_a_hidden_dependency_are_not_covered(gate, edit, clone, only):
    only(OutputInstrument)
    edit("interpolators", "radius = int(4 * sigma", "radius = int(3 * sigma")
    edit("interpolators", "use center, left or right", "use left, center or right")
    (clone / "requirements.txt").write_text("numpy<2\n")
    result = gate.compare("HEAD", None, [SPIKES], timing=False)
    gaps = "\n".join(result.not_covered)
    assert result.exit_code() == 0
    assert result.exit_code(strict=True) == 2
    assert answer.of(result).startswith("Not verified")
    assert "(and 2 more)" in answer.of(result)
    assert "_smooth" in gaps
    assert "SpikeInterpolator.__init__" in gaps
    assert "requirements.txt: its packages were not installed" in gaps


def test_a_notebook_comments_and_layout_run_no_case(chosen_clone, edit, inline):
    (chosen_clone / "demo.ipynb").write_text("{}")
    edit("interpolators", '"""One device\'s values at any times."""', '"""Other words."""  # hm')
    edit("interpolators", "1.0 / meta", "(1.0)   / meta")
    done = inline("compare", "HEAD", "--json")
    result, listed = json.loads(done.stdout), inline("compare", "--list").stdout.splitlines()
    assert done.returncode == 0
    assert f"reaches none of the {len(listed)} cases" in result["answer"]
    assert [case["name"] for case in result["cases"]] == listed
    assert not result["not_covered"]
    found = {(case["verdict"], case["reached"], case["blocks"]) for case in result["cases"]}
    assert found == {("same", False, 0)}


def test_a_change_that_is_meant_passes_and_is_still_shown(chosen_clone, edit, inline):
    edit(*OUTPUT["closed interval"][:3])
    arguments = "compare", "HEAD", "-b", "TimeInterval.*True", "--no-timing"
    assert inline(*arguments, "--accept", "memory").returncode == 1
    done = inline(*arguments, "--accept", "output")
    assert done.returncode == 0
    assert done.stdout.startswith("Safe but for what is accepted: ")
    assert "wrong output" in done.stdout


def test_three_dots_start_from_the_merge_base(clone, commit):
    start, ours = git(clone, "rev-parse", "HEAD"), commit(clone, "Ours")
    git(clone, "checkout", "--quiet", start)
    theirs = commit(clone, "Theirs")
    assert revisions.named(clone, f"{theirs}...{ours}", None) == (start, ours, ())
    assert revisions.named(clone, f"{ours}...", None) == (start, None, ())
    assert revisions.named(clone, start, ours) == (start, ours, ())
    *pair, [remark] = revisions.named(clone, theirs, ours)
    assert pair == [theirs, ours]
    assert "lacks 1 commit" in remark


def test_bisect_places_a_leak_with_no_clock(gate, edit, clone, commit, only):
    only(SamplingInstrument, ResourcesInstrument)
    commits = [git(clone, "rev-parse", "HEAD"), commit(clone)]
    edit(*SMALL_LEAK)
    commits += [leak := commit(clone), commit(clone)]
    found = bisection.bisect(gate, commits, [INTERVAL], None, 0.02, timing=False)
    assert (found.outcome, found.commit) == ("found", leak)
    assert "more memory" in found.message
    assert found.steps[0].case.blocks == 0
