"""The checks for what optimisations break, against bugs that are planted in the bundled library."""

import shutil
import sys
import tempfile

import pytest

from benchmarks.scenarios import drawn, reuse, storage
from harness.library import REFERENCE
from loaderbench.errors import Skip, explain
from loaderbench.folders import SUITE
from loaderbench.output.outputs import Output, between

VALUES = "        values = self._values(times[valid])\n"
NEAREST = "        return self._stored.array.take(self._row(times), axis=0)\n"
FILL = "            out[first:end] = resize("
SCREEN, SEQUENCE = "a screen of float32", "a sequence"
CACHED = " with cache_data=True"


def answering(*lines):
    """An edit that replaces the line in which every device finds its values."""
    return "interpolators", VALUES, "".join(f"        {line}\n" for line in lines)


# The scenario, the check that must show the bug, and the edits: a module, a text and its new form.
BUGS = {
    "the last trial is kept by its file's name and shape": (
        reuse.scenario_screens, f"{SCREEN}, in turns with another of its shape",
        ("trials", "class Trial:", "LAST = {}\nclass Trial:"),
        (
            "trials", '        stored = np.load(self.path, mmap_mode="r")\n',
            "        if (key := (self.path.name, self.length, self.size)) not in LAST:\n"
            "            LAST.clear()\n"
            "            LAST[key] = np.load(self.path)\n"
            "        stored = LAST[key]\n",
        ),
    ),
    "a run of cached float32 frames is a slice": (
        reuse.scenario_screens, f"{SCREEN}{CACHED}, whose results the caller changes",
        (
            "interpolators", FILL,
            "            if pixels.shape == out.shape and pixels.dtype == out.dtype:\n"
            f"                return pixels\n{FILL}",
        ),
    ),
    "responses are flattened in the order of their memory": (
        storage.scenario_sequences, "a phase-shifted sequence in Fortran order",
        ("files", "np.ascontiguousarray(stored)", "np.asarray(stored)"),
        ("interpolators", "[step:].reshape(-1)", '[step:].ravel(order="K")'),
    ),
    "a run of rows is a slice of the map": (
        reuse.scenario_sequences, f"{SEQUENCE}, as it comes",
        (
            "interpolators", NEAREST,
            "        rows = self._row(times)\n"
            "        if len(rows) and (np.diff(rows) == 1).all():\n"
            f"            return self._stored.array[rows[0] : rows[-1] + 1]\n{NEAREST}",
        ),
    ),
    "results share a buffer": (
        reuse.scenario_sequences, f"{SEQUENCE}, whose results the caller keeps",
        answering(
            "new = self._values(times[valid])",
            "(values := vars(self).setdefault(str(new.shape), new))[:] = new",
        ),
    ),
    "a file is kept by its path": (
        reuse.scenario_sequences, f"{SEQUENCE}, that replaces another in its folder",
        ("files", "class StoredArray:", "import functools\n@functools.cache\nclass StoredArray:"),
    ),
    "times are taken to move forwards": (
        reuse.scenario_sequences, f"{SEQUENCE}, asked in another order",
        answering(
            "self.latest = max(getattr(self, 'latest', 0), times[-1])",
            "values = self._values(times[valid] + (self.latest - times[-1]) / 10)",
        ),
    ),
    "the last query is kept without a copy": (
        reuse.scenario_sequences, f"{SEQUENCE}, asked with one array that is refilled",
        answering(
            "if not np.array_equal(times, getattr(self, 'asked', None)):",
            "    self.asked, self.found = times, self._values(times[valid])",
            "values = self.found.copy()",
        ),
    ),
    "a thread of the parent's does the work": (
        reuse.scenario_sequences, f"{SEQUENCE}, after a fork",
        answering(
            "import os",  # A pool of threads would hang in the child. This fails at once.
            "assert vars(self).setdefault('owner', os.getpid()) == os.getpid()",
            VALUES.strip(),
        ),
    ),
    "a lock is kept": (
        reuse.scenario_sequences, f"{SEQUENCE}, after pickling",
        answering("import threading", "self.lock = threading.Lock()", VALUES.strip()),
    ),
    "items are kept": (
        reuse.scenario_datasets, "a cached dataset, whose results the caller changes",
        ("datasets", "    def __getitem__", "    @cache\n    def __getitem__"),
        ("datasets", "import json", "import json\nfrom functools import cache"),
    ),
    "a batch's memory is used again while it is held": (
        reuse.scenario_loaders, "a multisession loader, whose results the caller keeps",
        ("batches", "weakref.finalize(lent, _spare.append, memory)", "_spare.append(memory)"),
    ),
}  # fmt: skip


@pytest.fixture
def output(tmp_path, monkeypatch):
    """Runs one check on a copy of the bundled library with these edits, or on the reference."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def forget():
        for name in [name for name in sys.modules if name.startswith("planted_refanto")]:
            del sys.modules[name]

    def run(scenario, check, edits=()):
        monkeypatch.setenv("LOADERBENCH_PACKAGE", "planted_refanto" if edits else REFERENCE.package)
        if edits:
            forget()
            shutil.rmtree(tmp_path / "planted_refanto", ignore_errors=True)
            shutil.copytree(SUITE / "reference/refanto", tmp_path / "planted_refanto")
            monkeypatch.syspath_prepend(tmp_path)
        for module, old, new in edits:
            file = tmp_path / f"planted_refanto/{module}.py"
            assert file.read_text().count(old) == 1
            file.write_text(file.read_text().replace(old, new))
        try:
            return Output.of(scenario()[check]())
        except (Skip, RuntimeError) as error:
            return Output(error=explain(error))

    yield run
    forget()


@pytest.mark.parametrize("bug", BUGS)
def test_a_broken_optimisation_changes_the_output_of_its_check(output, bug):
    scenario, check, *edits = BUGS[bug]
    right = output(scenario, check)
    assert right.arrays
    assert not between(right, output(scenario, check))
    assert between(right, output(scenario, check, edits))


UNFORESEEN = {
    "a video's frames are taken to be evenly spaced": (
        "        trials = self.first_frames.searchsorted(frames, ",
        "        if len(frames) > 2 and frames[-1] - frames[0] == len(frames) - 1:\n"
        "            frames = frames[0] + np.arange(len(frames))\n"
        "        trials = self.first_frames.searchsorted(frames, ",
    ),
    "rows are counted in 16 bits": (
        "self._position(times).astype(np.intp)",
        "self._position(times).astype(np.intp) % 2**16",
    ),
}


@pytest.mark.parametrize("bug", UNFORESEEN)
def test_random_recordings_show_what_nobody_foresaw(output, bug):
    def all_draws():
        return {"all": lambda: [check() for check in drawn.scenario_devices().values()]}

    right = output(all_draws, "all", [("interpolators", VALUES, VALUES)])
    assert right.arrays
    assert not between(right, output(all_draws, "all", [("interpolators", VALUES, VALUES)]))
    assert between(right, output(all_draws, "all", [("interpolators", *UNFORESEEN[bug])]))
