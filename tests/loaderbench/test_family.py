import os
import subprocess
import sys

import pytest

from loaderbench import family
from loaderbench.memory import tree_pss

HOG = "import sys; block = b'x' * 100_000_000; print(flush=True); sys.stdin.read()"
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HOG!r}])"


def test_descendants_count_and_their_faults_outlast_them():
    before = family.tree_faults()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as child:
        child.stdout.readline()
        assert 100e6 < tree_pss(child.pid) < 150e6
        faults = family.tree_faults(child.pid)
    assert family.tree_faults() - before >= faults > 0


def test_reads_are_counted(tmp_path):
    if not os.path.exists("/proc/self/io"):
        pytest.skip("this kernel has no I/O counters")
    (tmp_path / "data").write_bytes(bytes(5_000_000))
    _, before = family.tree_reads()
    (tmp_path / "data").read_bytes()
    assert family.tree_reads()[1] - before >= 5_000_000
