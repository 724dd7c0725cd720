"""`compare --loader` and `bisect --loader`, in a small repository that classifies images."""

import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from loaderbench.gate.instruments import resources
from loaderbench.gate.instruments.batches import BatchesInstrument
from loaderbench.gate.instruments.resources import ResourcesInstrument
from loaderbench.git import git

DATA = """
import os, time
from pathlib import Path
import numpy as np, torch
from PIL import Image

KEPT = []

def decode(path):
    return np.array(Image.open(path).convert("RGB"))

class Pictures:
    def __init__(self):
        self.paths = sorted(Path("data").resolve().glob("*/*.png"))
        Path("data/index.txt").write_text(str(len(self.paths)))

    def __len__(self):
        return 8 * len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index % len(self.paths)]
        image = torch.from_numpy(decode(path)[::2, ::2] / 255).float()
        image = (image - 0.5) / 0.25
        if torch.rand(()) < 0.5:
            image = image.flip(1)
        return image, int(path.parent.name), str(path)
"""
TRAIN = """
import torch
from pets.data import Pictures

def loader():
    return torch.utils.data.DataLoader(Pictures(), 2, shuffle=True, num_workers=1)
"""
# How setuptools makes `pip install -e .` work where a path alone would not.
FINDER = """
import importlib.util, sys, types
def find(name, path=None, target=None):
    if name == "pets":
        return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(types.SimpleNamespace(find_spec=find))
"""
LOAD = "        image = torch.from"
EDITS = {
    "refactoring": ("(image - 0.5) / 0.25", "image.sub(0.5).div(0.25)"),
    "leak": ("        return image,", "        KEPT.append(image)\n        return image,"),
    "doubled": (LOAD, f"        decode(path), time.sleep(0.01)\n{LOAD}"),
    "halved": ("        decode(path), time.sleep(0.01)\n", ""),
    "nothing": ("KEPT = []", "KEPT = []  # of images"),
    "unnormalized": ("image.sub(0.5).div(0.25)", "image"),
    "unseeded": ("torch.rand(())", "os.urandom(1)[0] / 255"),
    "respelled": ("image.flip(1)", "torch.flip(image, [1])"),
}


@pytest.fixture(scope="module")
def pets(tmp_path_factory, commit, inline):
    top, site = tmp_path_factory.mktemp("my pets"), tmp_path_factory.mktemp("site")
    git(top, "init", "--quiet")
    for number in range(8):
        (top / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(64, size=(128, 128, 3), dtype="u1")
        Image.fromarray(pixels).save(top / f"data/{number % 2}/{number}.png")
    (package := top / "lib/pets").mkdir(parents=True)
    (package / "__init__.py").touch()
    (site / "sitecustomize.py").write_text(FINDER.format(str(package / "__init__.py")))
    (top / ".gitignore").write_text("data/\n")
    (top / "data/index.txt").write_text("mine")
    (file := package / "data.py").write_text(DATA)
    commits = {"first": commit(top)}
    for name, (old, new) in EDITS.items():
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
        commits[name] = commit(top, name)
    (top / "train.py").write_text(TRAIN)  # which no commit has

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in top.rglob("*")}

    def run(command, base, head, *options):
        before = contents()
        arguments = commits[base], commits[head], "--loader", "train.py:loader", "--json", *options
        done = inline(command, *arguments, cwd=top, env={"PYTHONPATH": os.fspath(site)})
        assert contents() == before
        assert done.stdout, done.stderr
        return done.returncode, json.loads(done.stdout)

    return SimpleNamespace(run=run, commits=commits, top=top)


def test_a_refactoring_passes(pets):
    status, found = pets.run("compare", "first", "refactoring", "--no-timing")
    [case] = found["cases"]
    assert status == 0
    assert case["checked"]
    assert not (case["output_changed"])
    assert not (case["not_comparable"])
    assert found["decision"] == "safe"
    assert "all 32 batches of two epochs" in found["answer"]
    assert "time was not measured" in found["answer"]


@pytest.mark.slow
def test_a_doubled_decode_is_slower_with_the_work_that_shows_it(pets, first_proof):
    status, found = pets.run("compare", "leak", "doubled", "--budget", 120)
    [case] = found["cases"]
    assert (status, case["worse"]) == (1, ["time"])
    assert case["parallel"]
    assert case["work"]["read"][1] == pytest.approx(2 * case["work"]["read"][0], rel=0.05)
    assert case["stage"]["function"] == "fetch"


def test_a_leak_in_a_worker_is_found(pets, only, monkeypatch):
    only(BatchesInstrument, ResourcesInstrument)
    monkeypatch.setattr(resources, "REPEATS", 1)  # the second is just like the first
    status, found = pets.run("compare", "refactoring", "leak", "--no-timing")
    assert (status, found["cases"][0]["worse"]) == (1, ["memory"])


def test_a_dropped_normalization_is_bisected(pets, only):
    only(BatchesInstrument)
    status, found = pets.run("bisect", "halved", "unnormalized", "--no-timing")
    assert (status, found["commit"]) == (0, pets.commits["unnormalized"])
    assert "output" in found["message"]


def test_output_that_cannot_be_seeded_is_not_verified(pets, only):
    only(BatchesInstrument)
    status, found = pets.run("compare", "unseeded", "respelled", "--no-timing")
    [case] = found["cases"]
    assert (status, case["output_changed"], case["not_comparable"]) == (2, False, ["batch[0]"])
    assert found["answer"].startswith("Not verified")
    assert "not comparable" in found["answer"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--loader train.py", "FILE.py:NAME"),
        ("--loader other.py:x", "no file other.py"),
        ("--loader train.py:loader --bench x", "Leave out --bench"),
    ],
)
def test_bad_input_is_explained(pets, inline, arguments, message):
    done = inline("compare", "HEAD", *arguments.split(), cwd=pets.top)
    assert done.returncode == 2
    assert message in done.stderr
