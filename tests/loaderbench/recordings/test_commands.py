import json
import re
import shutil

import pytest
import yaml

from harness.library import REFERENCE
from loaderbench.batches import digest
from loaderbench.gate.sides import read_only
from loaderbench.recordings.prepare import prepared
from loaderbench.training.sessions import LabLoader
from loaderbench.training.tunable import Settings


def test_loader_diagnoses_several_sessions_with_one_set_of_workers(loaderbench, session):
    second = shutil.copytree(session, session.with_name("souris 2"))
    done = loaderbench(
        "loader", "--data", f"{session}/", second, "--batches", 4, "--json", torch=True
    )
    report = json.loads(done.stdout)
    assert {"read", "handover"} <= report["stages"].keys()
    assert not report["rebuilt"]
    assert re.match("Library: .*\n2 sessions with 2 workers each", "\n".join(report["data"]))


def test_two_configurations_are_compared(loaderbench, session, config_file):
    first = shutil.copy(config_file(num_workers=0, batch_size=2), session.parent / "a.yaml")
    second = config_file(num_workers=0, batch_size=2, shuffle=False)
    options = "--config", first, "--against", second, "--budget", 0.1, "--json"
    done = loaderbench("loader", "--data", session, *options, torch=True)
    assert "read-only" not in done.stdout + done.stderr
    found = json.loads(done.stdout)
    assert found["output_changed"]
    assert found["ratio"] > 0
    assert found["names"][0] == str(first)


def test_tuning_sessions_keeps_numba_safe_to_fork(loaderbench, session, tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_THREADING_LAYER", raising=False)
    step = tmp_path / "step.py"
    step.write_text("import os\ndef run(_): raise ValueError(os.getenv('NUMBA_THREADING_LAYER'))")
    done = loaderbench("loader", "--data", session, "--tune", "--step", f"{step}:run", torch=True)
    assert done.returncode == 2
    assert "ValueError: workqueue" in done.stderr


@pytest.mark.parametrize(
    ("mechanism", "without", "refusal"),
    [("mounts", [], "Read-only file system"), ("landlock", ["mounts"], "Permission denied")],
)
def test_the_kernel_refuses_a_write_to_the_recording(
    command_without, session, tmp_path, mechanism, without, refusal
):
    if mechanism not in read_only.available():
        pytest.skip(f"this kernel does not offer {mechanism}")
    file, step = session / "responses/data.mem", tmp_path / "step.py"
    step.write_text(f"def run(_): open({str(file)!r}, 'wb')")
    size, options = file.stat().st_size, ("--step", f"{step}:run", "--batches", 1)
    done = command_without(without, "loader", "--data", session, *options, torch=True)
    assert done.returncode == 2
    assert refusal in done.stderr
    assert file.stat().st_size == size


def test_landlock_leaves_room_for_a_trace_beside_the_recording(command_without, session):
    arguments = "loader", "--data", session, "--batches", 2, "--trace", "trace.json"
    done = command_without(["mounts"], *arguments, cwd=session.parent, torch=True)
    assert done.returncode == 0, done.stderr
    assert json.loads((session.parent / "trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--memory", "1MB"], "the limit is 1 MB"), (["--memory", "8"], "with its unit")],
)
def test_what_cannot_fit_is_refused(loaderbench, session, arguments, message):
    done = loaderbench("loader", "--data", session, *arguments)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    "settings",
    [Settings(0, cache_data=True), Settings(2, 4, True, False), Settings(2, 4, False, False, True)],
)
def test_the_printed_lines_give_the_settings_and_the_same_batches(session, config_file, settings):
    with prepared([session], config_file(prefetch_factor=2)) as lab:
        own = LabLoader(lab, REFERENCE)
        lines = own.lines(settings)
        changes = yaml.safe_load(lines.split("\n\n")[1])
        if settings.num_workers:
            assert changes["dataloader"]["prefetch_factor"] == 4
            assert f"{settings.class_name}(ChunkDataset" in lines
            assert ("thread_safe" in changes["dataloader"]) == settings.threads
        else:
            assert changes == {"dataset": {"cache_data": True}, "dataloader": {"num_workers": 0}}
            assert "# remove prefetch_factor" in lines
        ours, theirs = (digest(next(iter(own.build(one, 1)))) for one in (settings, own.present))
        assert ours == theirs
