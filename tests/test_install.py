"""The wheel, in a new environment outside the checkout."""

import os
import subprocess
import sys

import pytest

from loaderbench.cli import COMMANDS
from loaderbench.folders import SUITE
from scripts.fetch_for_tests import base_wheels


def run(*command, cwd=None, env=None, check=True):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "FORCE_"))}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | (env or {}),
        input="",
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not (check and done.returncode), done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=SUITE)
    [file] = folder.glob("*.whl")
    return file


def install(requirement, folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-compile", requirement)
    return folder / "bin"


@pytest.fixture(scope="module")
def base(wheel, tmp_path_factory):
    """The plain install, from wheels that were fetched beforehand. uv is far quicker than pip."""
    folder = tmp_path_factory.mktemp("base")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    options = "--no-cache", "--no-index", "--find-links", base_wheels()
    run(sys.executable, "-m", "uv", "pip", "install", "--python", folder, *options, wheel)
    return folder / "bin"


def test_the_base_install_times_a_loader(base, tmp_path):
    code = "import harness; print(len(harness.benchmark(range(50), 7)['batch_times']))"
    assert run(base / "python", "-c", code, cwd=tmp_path).stdout == "7\n"
    (tmp_path / "train.py").write_text("loader = [[1, 2]] * 100\n")
    done = run(base / "loaderbench", "loader", "train.py:loader", "--batches", "9", cwd=tmp_path)
    assert "9 batches" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert run(base / "loaderbench", "--version").stdout.startswith("loaderbench 0.")


def test_the_base_install_checks_recordings(base, tmp_path):
    run(base / "loaderbench", "data", "session", "--size", "smoke", cwd=tmp_path)
    os.truncate(tmp_path / "session/responses/data.mem", 8)
    done = run(base / "loaderbench", "loader", "--data", "session", cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert "data.mem is cut short" in done.stderr


def test_the_wheel_holds_the_recorded_results(base):
    code = "from loaderbench.folders import SUITE; print(len([*SUITE.glob('results/*/*.json')]))"
    recorded = len([*SUITE.glob("results/*/*.json")])
    assert run(base / "python", "-c", code, cwd=base).stdout == f"{recorded}\n"


def test_a_missing_extra_is_named_with_its_install_command(base, tmp_path):
    done = run(base / "loaderbench", "demo", cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert "pip install" in done.stderr
    assert "[suite]" in done.stderr


@pytest.mark.slow
def test_the_suite_extra_runs_the_demo(wheel, tmp_path):
    scripts = install(f"{wheel}[suite]", tmp_path / "env")
    arguments = "demo", "--out", "demo", "--bench", "interpolators.TimeInterval.*False"
    run(scripts / "loaderbench", *arguments, cwd=tmp_path, env={"LOADERBENCH_SIZE": "smoke"})
    assert "interpolators.TimeInterval" in (tmp_path / "demo/html/index.json").read_text()
    assert list(tmp_path.glob("demo/html/graphs/**/interpolators.TimeInterval*.json"))


def test_importing_and_asking_for_help_import_nothing_heavy():
    done = run(sys.executable, "-X", "importtime", "-m", "loaderbench", "--help", cwd=SUITE)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "asv", "scipy"}


@pytest.mark.parametrize("command", [command.__name__ for command in COMMANDS])
def test_each_commands_help_is_plain_and_has_examples(loaderbench, command):
    shown = loaderbench(command, "--help").stdout
    assert f"loaderbench {command}" in shown.partition("Examples:")[2]
    assert "\x1b" not in shown


def test_no_color_is_obeyed_on_a_terminal(tmp_path):
    code = "import typer; from loaderbench.cli import main, app\n"
    code += "app.command('bold')(lambda: typer.secho('text', fg='red', bold=True)); main()"
    terminal = f"import pty, sys; pty.spawn([sys.executable, '-c', {code!r}, 'bold'])"

    def shown(no_color):
        return run(sys.executable, "-c", terminal, cwd=SUITE, env={"NO_COLOR": no_color}).stdout

    assert "\x1b" in shown("")
    assert shown("1").strip() == "text"
