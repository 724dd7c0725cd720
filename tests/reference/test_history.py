import importlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
from torch.testing import assert_close

from harness import synthetic
from reference import history, refanto
from reference.refanto.datasets import ChunkDataset

SESSION = synthetic.Session(synthetic.SIZES["smoke"], complete=True)
TIMES = 5 + np.arange(60) / 30  # across trials
WORKING = [1, 2, 3, 4, 6, 7, 8]


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True).strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    history.build(folder)
    return folder


@pytest.fixture(scope="module")
def load(repository, tmp_path_factory):
    """Imports a module of the commit with a number from 1 to 8."""
    root = tmp_path_factory.mktemp("commits")
    for number in range(1, 9):
        package = root / f"example_commit{number}"
        package.mkdir()
        tree = ["git", "-C", repository, "archive", f"main~{8 - number}:refanto"]
        subprocess.run(["tar", "-xC", package], input=subprocess.check_output(tree), check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        yield lambda number, module: importlib.import_module(f"example_commit{number}.{module}")


def steps(operation):
    """Lines of Python run: a measure of the planted loops that no clock disturbs."""
    count, previous = 0, sys.gettrace()

    def trace(*event):
        nonlocal count
        count += 1
        return trace

    operation()
    sys.settrace(trace)
    try:
        operation()
    finally:
        sys.settrace(previous)
    return count


def test_main_holds_the_declared_commits_and_is_checked_out(repository):
    subjects = git(repository, "log", "--reverse", "--format=%s", "main").splitlines()
    assert subjects == [commit.subject for commit in history.COMMITS]
    assert git(repository, "status", "--short", "--branch") == "## main"
    assert git(repository, "diff", "--name-only", "main~6", "main~5") == "README.md"


def test_the_last_commit_is_the_source_but_for_the_interval_slowdown(repository):
    source = {f"refanto/{path.name}": path.read_text() for path in history.SOURCE.glob("*.py")}
    (edit,) = history.INTERVAL_BY_INTERVAL
    edit.apply(source)
    assert source == {f"refanto/{p.name}": p.read_text() for p in repository.glob("refanto/*")}


def test_the_users_git_settings_change_nothing(repository, tmp_path, monkeypatch):
    home, folder = tmp_path / "home", tmp_path / "with space"
    (home / ".config/git").mkdir(parents=True)
    folder.mkdir()
    (home / ".gitconfig").write_text("[core]\nautocrlf = true\n[commit]\ngpgsign = true\n")
    (home / ".config/git/attributes").write_text("* text eol=crlf\n")
    with monkeypatch.context() as patch:
        patch.delenv("XDG_CONFIG_HOME", raising=False)
        settings = {
            "HOME": home,
            "GIT_DIR": tmp_path / "other",
            "GIT_AUTHOR_NAME": "X",
            "TZ": "EST5",
        }
        for name, value in settings.items():
            patch.setenv(name, str(value))
        history.build(folder)
    assert git(folder, "rev-parse", "main") == git(repository, "rev-parse", "main")
    assert b"\r" not in (folder / "README.md").read_bytes()


def test_a_folder_with_files_is_refused(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ValueError, match="not empty"):
        history.build(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_the_fingerprint_follows_the_source_and_a_stale_edit_raises(tmp_path, monkeypatch):
    before = history.fingerprint()
    monkeypatch.setattr(history, "SOURCE", shutil.copytree(history.SOURCE, tmp_path / "refanto"))
    assert history.fingerprint() == before
    (history.SOURCE / "files.py").write_text("")
    assert history.fingerprint() != before
    (history.SOURCE / "trials.py").write_text("")
    with pytest.raises(ValueError, match="trials.py must contain"):
        history.fingerprint()


def test_the_fifth_commit_cannot_be_imported(load):
    with pytest.raises(ImportError, match="scaling"):
        load(5, "interpolators")


@pytest.mark.parametrize("number", WORKING)
def test_the_only_wrong_output_is_linear_with_a_start_time_before_the_sixth(load, number):
    def agrees(folder, **options):
        kinds = load(number, "interpolators").Interpolator, refanto.Interpolator
        return np.allclose(*(kind.create(folder, **options).interpolate(TIMES) for kind in kinds))

    session = synthetic.cached(SESSION)
    assert all(agrees(session / name) for name in ("screen", "responses", "intervals", "spikes"))
    assert agrees(session / "screen", rescale=True, rescale_size=(20, 30))
    assert_close(load(number, "datasets").ChunkDataset(session)[0], ChunkDataset(session)[0])
    for shifted in (False, True):
        for start in (0.0, 2.5):
            folder = synthetic.cached(synthetic.Sequence(10, 4, start=start, shifted=shifted))
            assert agrees(folder, interpolation_mode="linear") == (start == 0 or number >= 6)


@pytest.mark.parametrize(
    ("case", "slow"),
    [
        ("screen", [2, 3, 4, 6]),
        ("intervals", [4, 6, 7, 8]),
        ("responses", [1, 2, 3, 4, 6, 7]),
        ("default screen", [4, 6]),
    ],
)
def test_extra_work_is_planted_in_the_declared_commits(load, case, slow):
    def work(number):
        name, options = case, {}
        if case == "default screen":
            devices = load(number, "configs").DEFAULT_CONFIG["dataset"]["modality_config"]
            name, options = "screen", {"cache_data": True, **devices["screen"]["interpolation"]}
        folder = synthetic.cached(SESSION) / name
        opened = load(number, "interpolators").Interpolator.create(folder, **options)
        return steps(lambda: opened.interpolate(TIMES - 3))

    counts = {number: work(number) for number in WORKING}
    assert [number for number in WORKING if counts[number] > 2 * min(counts.values())] == slow
