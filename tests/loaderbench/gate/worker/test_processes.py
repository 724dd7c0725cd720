"""No process outlives its case or its command."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.inline import all_end, announcing

BENCHMARKS = "asv_bench/benchmarks/bench.py"


def test_a_hang_fails_ends_the_checks_and_leaves_no_process(project):
    suite = """
        import shapes
        def track_it(size):
            return shapes.area(size)
        track_it.params, track_it.timeout = [1, 2, 3, 4], 0.3
    """
    project.write({"shapes.py": "import os\ndef area(size): return size", BENCHMARKS: suite})
    project.commit()
    project.run("compare", "--list")  # which starts the shared worker
    before = psutil.Process().children(recursive=True)
    project.edit("shapes.py", "return size", "os.system('sleep 600')")
    status, _, cases = project.compare()
    [hung] = (case for case in cases.values() if case["worse"])
    assert (status, hung["verdict"]) == (1, "failed")
    assert "hung" in hung["reason"]
    assert "ended before it was checked" in cases["track_it(4)"]["why_unchecked"]
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_process(own, tmp_path, stop):
    suite = """
        import multiprocessing, time, shapes
        def track_it():
            multiprocessing.Process(target=time.sleep, args=[shapes.PAUSE]).start()
            (worker := multiprocessing.Process(target=shapes.load)).start()
            worker.join()
    """
    own.write({"shapes.py": "PAUSE = 0\ndef load(): pass", BENCHMARKS: suite})
    own.commit()
    command = [sys.executable, "-m", "loaderbench", "compare", "HEAD"]
    command += ["--writable", tmp_path / "pipes"]
    environment = os.environ | {"TMPDIR": str(tmp_path.parent)}  # a killed command cannot tidy up
    with announcing(tmp_path) as (line, wait):
        own.write({"shapes.py": f"PAUSE = 600\ndef load(): {line}"})
        with psutil.Popen(command, cwd=own.top, env=environment) as process:
            try:
                wait(process)
                family = process.children(recursive=True)
            finally:
                process.send_signal(stop)
    assert process.returncode not in (0, 1)
    assert len(family) >= 4  # the worker, a fork with its two workers, and perhaps the other side
    assert all_end(family)
