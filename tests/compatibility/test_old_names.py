"""Programs written against the manual of commit 8255cd9, with its names."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer

import harness
from harness import synthetic
from loaderbench.cli import app
from loaderbench.folders import SUITE

OLD = Path(__file__).with_name("version-1")
ARGUMENTS = {
    "benchmark": "loader n_batches n_warmup verbose timeout",
    "diagnose": "loader step n_batches n_warmup timeout",
    "split_dataloader": "loader devices remainder",
    "stage": "name",
    "ThreadedDataLoader": "dataset batch_size shuffle sampler batch_sampler num_workers collate_fn "
    "pin_memory drop_last timeout generator prefetch_factor pad_last oversubscribe dataset_factory",
}
WORKLOAD = """

def smoothed_spikes(sigma: float) -> Operation:
    return query("spikes", smoothing_sigma=sigma)
"""
BENCHMARK = '''
from harness.errors import Skip
from harness.workloads import interpolators
from harness.workloads.cases import Timed, Tracked
from harness.workloads.operation import Operation


class SmoothedSpikes(Timed):
    """Spike counts, smoothed over time."""

    params = ([1.0, 4.0],)
    param_names = ["sigma"]
    workload = interpolators.smoothed_spikes

    def time_interpolate(self, sigma: float) -> None:
        self.run()


def nothing() -> Operation:
    return Operation(lambda: None)


class Nothing(Timed):
    workload = nothing

    def time_it(self) -> None:
        self.run()


def absent() -> int:
    raise Skip("not here")


class Absent(Tracked):
    unit = "things"
    workload = absent

    def track_it(self) -> object:
        return self.value
'''
VERSIONS = """
import json, pkgutil, importlib, benchmarks
for module in pkgutil.iter_modules(benchmarks.__path__):
    for name, cls in vars(importlib.import_module(f"benchmarks.{module.name}")).items():
        if getattr(cls, "__module__", "") == f"benchmarks.{module.name}":
            print(f"{module.name}.{name}", cls.revision, cls().version)
"""


@pytest.fixture
def output(python):
    """Gives what a new Python prints. Only a new one imports the code in its current folder."""

    def run(*arguments, cwd, exits=0):
        done = python(*arguments, cwd=cwd, anew=True)
        assert done.returncode == exits, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_public_names_keep_their_arguments(name):
    before, now = ARGUMENTS[name].split(), inspect.signature(getattr(harness, name)).parameters
    positional = [key for key, each in now.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert name in harness.__all__
    assert set(before) <= set(now)
    assert [key for key in positional if key in before] == before[
        : len(set(positional) & {*before})
    ]


def test_every_command_keeps_its_flags_and_defaults():
    commands = typer.main.get_command(app).commands
    for name, before in json.loads((OLD / "commands.json").read_text()).items():
        now = {
            p.opts[0] if p.param_type_name == "option" else p.name.upper(): p
            for p in commands[name].params
        }
        for key, (spellings, default, repeats) in before.items():
            assert set(spellings) <= {*now[key].opts, *now[key].secondary_opts}
            assert (now[key].default, now[key].multiple or now[key].nargs == -1) == (
                default,
                repeats,
            )


@pytest.mark.parametrize("size", synthetic.SIZES)
def test_revision_1_is_the_version_that_each_benchmark_had(size, monkeypatch, output):
    monkeypatch.setenv("LOADERBENCH_SIZE", size)
    before = {
        k: v[size] for k, v in json.loads((OLD / "versions.json").read_text()).items() if size in v
    }
    now = {
        name: rest for name, *rest in map(str.split, output("-c", VERSIONS, cwd=SUITE).splitlines())
    }
    assert len(before) >= 34
    for name, version in before.items():
        assert (now[name][1] == version) == (now[name][0] == "1")


def test_the_recipe_works_under_the_old_configuration_after_its_upgrade_step(
    tmp_path, home, output, without_torch
):
    for package in "harness", "loaderbench", "benchmarks", "reference":
        shutil.copytree(SUITE / package, home / package)
    old = (OLD / "asv.conf.json").read_text()
    (home / "asv.conf.json").write_text(old.replace(".harness.history.", ".loaderbench."))
    (home / "benchmarks/mine.py").write_text(BENCHMARK)
    with (home / "harness/workloads/interpolators.py").open("a") as file:
        file.write(WORKLOAD)

    said = output("-m", "asv", "run", "--quick", "--show-stderr", "--bench", "^mine", cwd=home)
    [file] = home.glob(".asv/results/*/*-refanto-*.json")
    values, _, version, *_ = json.loads(file.read_text())["results"][
        "mine.SmoothedSpikes.time_interpolate"
    ]
    assert min(values) > 0
    assert version.endswith("-smoke")
    assert "not here" in said

    synthetic.write(synthetic.Session(synthetic.chosen_size(), complete=True), tmp_path / "mouse")
    profile = (
        "-m",
        "loaderbench",
        "profile",
        "-b",
        r"Smoothed.*4\.0|Nothing",
        "--data",
        tmp_path / "mouse",
    )
    said = output(*profile, cwd=home)
    assert "refanto/interpolators.py" in said
    assert "skipped: this case has data of its own" in said
    shutil.rmtree(tmp_path / "mouse/spikes")
    assert "has no spikes device" in output(*profile, cwd=home, exits=2)
