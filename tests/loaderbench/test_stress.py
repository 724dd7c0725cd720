"""Input past any limit, signals, and awkward output folders."""

import os
import select
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
from torch.utils.data import DataLoader

from harness import synthetic
from harness.errors import as_skip
from loaderbench.errors import explain
from loaderbench.folders import SUITE
from loaderbench.project import packages
from loaderbench.project.library import CHOICE, choose
from tests.support.launching import after

ANCHORS = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(12)
)
TEXTS = "a0: xx\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 10}\n" for n in range(12))


@pytest.mark.parametrize(
    "text, message",
    [
        (ANCHORS + "dataset: {extra: *a12}", "anchors that expand"),
        ("dataset: &a {extra: *a}", "anchors that expand"),
        ("dataset: " + "[" * 100_000, "nest"),
        ("dataloader: {batch_size: " + "9" * 400 + "}", "batch_size is 999"),
        ("dataloader: {batch_size: " + "9" * 5000 + "}", "impossible value"),
    ],
    ids=["anchors", "cycle", "depth", "digits", "more digits"],
)
def test_a_configuration_past_a_limit_is_refused(loaderbench, home, text, message):
    (home / "c.yaml").write_text(text)
    arguments = "--data", synthetic.sessions(1)[0], "--config", "other.yaml", "--config", "c.yaml"
    done = loaderbench("loader", *arguments, cwd=home, timeout=60)
    assert done.returncode == 2
    assert message in done.stderr
    assert "more than once" in done.stderr


def test_references_that_never_end_are_refused(python, home):
    (home / "c.yaml").write_text(TEXTS + "dataset:\n  extra: ${a12}")
    impatient = "from loaderbench.recordings import config; config.PATIENCE = 0.3"
    arguments = "loader", "--data", synthetic.sessions(1)[0], "--config", "c.yaml"
    done = python(*after(impatient, *arguments), cwd=home, timeout=60)
    assert done.returncode == 2
    assert "never end" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["use", "~no-such-user/x"], "unknown user"),
        (["loader", "--data", "~no-such-user/x"], "unknown user"),
        (["data", "~no-such-user/x"], "unknown user"),
        (["compare", "HEAD", "-b", "(" * 3000 + ")" * 3000], "not a regular expression"),
        (["compare", "HEAD", "-b", "a{99999999999}"], "not a regular expression"),
        (["compare", "HEAD", "-b", "a" * 99_999], "over 10,000 characters"),
        (["nightly", "HEAD..HEAD~2"], "is backwards"),
    ],
)
def test_a_bad_argument_is_refused(loaderbench, home, arguments, message):
    done = loaderbench(*arguments, cwd=home)
    assert done.returncode == 2
    assert message in done.stderr


def test_json_that_is_nested_too_deep_is_refused(loaderbench, home):
    (home / CHOICE).write_text("[" * 100_000)
    assert "nested over 50 levels" in loaderbench("use").stderr


def test_the_current_folder_can_be_filled_and_keeps_what_a_host_needs(loaderbench, home):
    site, data = home / "site", home / "data"
    for folder in site, data:
        folder.mkdir()
        (folder / ".nojekyll").touch()
    before = site.stat().st_ino, data.stat().st_ino  # a mount point cannot be renamed either
    results = SUITE / "tests/compatibility/version-1/results"
    for _ in range(2):
        done = loaderbench("publish", "--recorded", "--results", results, "--html", ".", cwd=site)
        assert done.returncode == 0, done.stderr
    assert loaderbench("data", ".", "--size", "smoke", cwd=data).returncode == 0
    assert (site.stat().st_ino, data.stat().st_ino) == before
    assert {"index.html", ".nojekyll"} <= {*os.listdir(site)}
    assert "screen" in os.listdir(data)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
def test_a_signal_leaves_no_worker_and_where_it_can_no_folder(home, tmp_path_factory, ending):
    scratch = tmp_path_factory.mktemp("t")  # torch's sockets go here, and their paths must be short
    (home / "step.py").write_text("def step(_): print('started', flush=True)")
    arguments = "--data", synthetic.sessions(1)[0], "--step", "step.py:step", "--batches", "99999"
    with subprocess.Popen(
        [sys.executable, "-m", "loaderbench", "loader", *arguments, "--timeout", "60"],
        cwd=home,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as command:
        assert b"started\n" in iter(command.stderr.readline, b"")
        workers = psutil.Process(command.pid).children(recursive=True)
        endings = [os.pidfd_open(worker.pid) for worker in workers]
        command.send_signal(ending)
        try:
            command.wait(60)
        finally:
            command.kill()

    assert len(workers) >= 2
    for ended in endings:  # each becomes readable when its process ends
        assert select.select([ended], [], [], 60)[0]
        os.close(ended)
    assert ending == signal.SIGKILL or not list(scratch.glob("loaderbench-*"))


def test_a_users_file_imports_the_chosen_clone(loaderbench, home, clone):
    choose(clone).save(home)
    (clone / "refanto/mine.py").write_text("loader = [1] * 99")
    (home / "train.py").write_text("from refanto.mine import loader")
    done = loaderbench("loader", "train.py:loader", cwd=home)
    assert done.returncode == 0
    assert "50 batches" in done.stdout


def test_an_added_package_lies_on_top_of_those_installed(tmp_path, monkeypatch):
    packages.installed(choose(None).pins)
    with zipfile.ZipFile(tmp_path / "made_up-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("made_up.py", "")
        about = "made_up-1.dist-info"
        wheel.writestr(f"{about}/METADATA", "Metadata-Version: 2.1\nName: made-up\nVersion: 1\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{about}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    pins = choose(None, ("made-up==1",)).pins
    folder = packages.installed(pins)
    code = (
        "from importlib.util import find_spec as f; print(f('made_up').origin, f('torch').origin)"
    )
    added, torch = subprocess.check_output([folder / "bin/python", "-c", code], text=True).split()
    assert added.startswith(str(folder))
    assert torch.startswith(str(packages.installed(choose(None).pins)))


def test_a_reason_is_the_cause_and_not_the_last_line():
    text = "No libfoo.\n[start of loading traceback]\nTraceback (most recent call last):\n[end]."
    assert explain(RuntimeError(text)) == "RuntimeError: No libfoo."

    def fail(_):
        raise RuntimeError(text)

    with pytest.raises(RuntimeError) as caught:
        list(DataLoader([1], num_workers=1, collate_fn=fail))
    assert explain(caught.value) == "RuntimeError: No libfoo."
    assert "ffmpeg" in str(as_skip(RuntimeError("Could not load libtorchcodec. Likely causes")))
