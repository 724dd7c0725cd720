import threading
from concurrent.futures import ThreadPoolExecutor

from filelock import FileLock

from loaderbench import folders

KILLED = """
import os, sys
from pathlib import Path
from loaderbench.folders import build_once

def build(folder):
    (folder / "half").touch()
    os.kill(os.getpid(), 9)

build_once(Path(sys.argv[1]), build)
"""


def test_a_killed_build_leaves_nothing_and_two_at_once_build_once(python, tmp_path, monkeypatch):
    folder = tmp_path / "data"
    assert python("-c", KILLED, folder).returncode == -9
    assert not folder.exists()
    both_found_it_missing, builds = threading.Barrier(2, timeout=60), []

    def lock(file):
        both_found_it_missing.wait()
        return FileLock(file)

    def build(partial):
        builds.append(partial)
        (partial / "whole").touch()

    monkeypatch.setattr(folders, "FileLock", lock)
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(folders.build_once, [folder] * 2, [build] * 2)] == [folder] * 2
    assert len(builds) == 1
    assert [file.name for file in folder.iterdir()] == ["whole"]
