"""`loaderbench run`."""

import json

import pytest

TRAIN = """
import os, sys
print(__name__, sys.argv[1:], os.path.isabs(__file__), {"torch", "numpy"} & set(sys.modules))
import time, torch, sibling

class Items:
    def __len__(self):
        return 10**6 if "long" in sys.argv else 16

    def __getitem__(self, index):
        time.sleep(0.02 if "long" in sys.argv else 0.005)
        return index

if __name__ == "__main__":
    os.chdir("/")
    context = "spawn" if "spawn" in sys.argv else None
    loader = torch.utils.data.DataLoader(Items(), 2, num_workers=1, multiprocessing_context=context)
    for epoch in range(10**6 if "forever" in sys.argv else 2):
        for batch in loader:
            print("step", flush=True)
            if "interrupted" in sys.argv and epoch:
                os.kill(os.getpid(), 2)  # SIGINT
    if "fail" in sys.argv:
        raise OSError("no space")
    sys.exit(7 if "seven" in sys.argv else None)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/train.py").write_text(TRAIN)
    (tmp_path / "my code/sibling.py").touch()
    return tmp_path


def test_the_script_runs_as_under_python_and_its_status_comes_through(loaderbench, folder):
    own = ["seven", "spawn", "--batches", "1", "--data", "a", "b", "--help"]
    done = loaderbench("run", "--save", "run.json", "my code/train.py", *own, cwd=folder, anew=True)
    assert done.returncode == 7
    assert done.stdout.startswith(f"__main__ {own} True set()\n")
    assert "Loader 1: DataLoader of Items" in done.stderr
    assert "Loader" not in done.stdout
    [report] = json.loads((folder / "run.json").read_text())["loaders"]
    assert report["batches"] == 16
    assert report["stages"]["fetch"]["mean"] >= 0.01


def test_batches_ends_a_module_after_so_many_steps(loaderbench, folder):
    """The epoch is long, or on a busy machine the workers' restarts would be the largest cost."""
    arguments = "run", "--batches", 21, "-m", "train", "long"
    done = loaderbench(*arguments, cwd=folder / "my code", torch=True)
    assert (done.returncode, done.stdout.count("step\n")) == (0, 21)
    assert "21 batches" in done.stderr
    assert "train.py:11 in Items.__getitem__" in done.stderr


def test_ctrl_c_gives_the_report(loaderbench, folder):
    arguments = "run", "my code/train.py", "forever", "interrupted"
    done = loaderbench(*arguments, cwd=folder, torch=True)
    assert done.returncode == 130
    assert "Loader 1" in done.stderr


def test_an_error_shows_the_scripts_traceback_and_the_report(python, folder):
    run = python("-m", "loaderbench", "run", "my code/train.py", "fail", cwd=folder, torch=True)
    said = run.stderr
    assert run.returncode == 1
    assert "OSError: no space" in said
    assert "Loader 1" in said
    assert "runpy" not in said
    assert "loaderbench" not in said.partition("OSError: no space")[0]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "name the script"),
        (["missing.py"], "no file missing.py"),
        (["-m", "missing.train"], "no module missing.train"),
        (["--save", "no/run.json", "my code/train.py"], "cannot save into no"),
        (["my code/sibling.py"], "nothing was measured"),
    ],
)
def test_bad_input_is_explained(loaderbench, folder, arguments, message):
    done = loaderbench("run", *arguments, cwd=folder)
    assert done.returncode == 2
    assert message in done.stderr


SPAWNS = """
import atexit, pickle, sys, torch

class Items(list):
    pass

def train(rank, epochs):
    for _ in range(epochs):
        list(torch.utils.data.DataLoader(Items(range(8)), 2))

if __name__ == "__main__":
    atexit.register(lambda: print("saved", pickle.loads(pickle.dumps(Items([1])))))
    torch.multiprocessing.start_processes(train, (int(sys.argv[1]),), 2, start_method=sys.argv[2])
    print("after")
"""


@pytest.mark.parametrize(
    "arguments, batches, printed",
    [
        (["train.py", 3, "spawn"], 12, "after\nsaved [1]\n"),
        (["--batches", 5, "-m", "train", 10**6, "fork"], 5, "saved [1]\n"),
    ],
)
def test_spawned_ranks_report_and_the_script_can_pickle_at_exit(
    loaderbench, tmp_path, arguments, batches, printed
):
    (tmp_path / "train.py").write_text(SPAWNS)
    done = loaderbench("run", "--save", "run.json", *arguments, cwd=tmp_path, torch=True)
    assert (done.returncode, done.stdout) == (0, printed)
    assert "Rank 1" in done.stderr
    for name in "run.json", "run-1.json":
        assert json.loads((tmp_path / name).read_text())["loaders"][0]["batches"] == batches
