"""Sides with packages of their own, which real pip installs from a folder of small wheels."""

import json
import zipfile

import pytest

from loaderbench.folders import cache_root
from tests.support.own import OwnProject
from tests.support.prepared import WITHOUT_TORCH, command_after, on_the_path

HALF = "def half(x):\n    return x / 2\n"
FLOOR = "def half(x):\n    return x // 2\n"
SLOW = "import time\ndef half(x):\n    time.sleep(0.002)\n    return x / 2\n"
RELEASES = {
    "halving": {"1.0": HALF, "1.1": HALF, "1.2": FLOOR, "1.3": FLOOR, "0.9": SLOW},
    "doubling": dict.fromkeys(["1.0", "2.0"], "def double(x):\n    return 2 * x\n"),
    "unused": dict.fromkeys(["1.0", "2.0"], ""),
    "tripling": {"1.0": "def triple(x):\n    return 3 * x\n"},
}
LIBRARY = """
    import doubling, halving

    def area(size):
        return halving.half(size) * doubling.double(size)
"""
SUITE = "import shapes\ndef time_area():\n    shapes.area(3)\n"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    """The wheels, and a folder in which the first release of each but the last is installed."""
    wheels, site = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    for name, releases in RELEASES.items():
        for version, code in releases.items():
            about = f"{name}-{version}.dist-info"
            files = {
                f"{name}.py": code,
                f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
                f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            }
            files[f"{about}/RECORD"] = "".join(f"{file},,\n" for file in files)
            with zipfile.ZipFile(wheels / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
                for file, text in files.items():
                    wheel.writestr(file, text)
                if version == "1.0" and name != "tripling":
                    wheel.extractall(site)
    return wheels, site


@pytest.fixture
def shapes(tmp_path, commit, python, index, monkeypatch):
    wheels, site = index
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    monkeypatch.setenv("LOADERBENCH_CACHE", str(site.with_name("cache of the upgrades")))
    command = command_after(python, on_the_path(site) + WITHOUT_TORCH)
    own = OwnProject(tmp_path / "my projects/shapes", commit, command)
    own.write({"shapes.py": LIBRARY, "asv_bench/benchmarks/bench.py": SUITE})
    own.write({"requirements.txt": "halving==1.0\ndoubling\n"})
    own.commit()
    return own


def test_of_several_upgrades_the_one_that_changes_the_output_is_named(
    shapes, index, python, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOADERBENCH_CACHE", str(tmp_path / "cache"))
    options = "--upgrade", "Doubling==2.0", "--upgrade", "halving", "--no-timing"
    status, result, cases = shapes.compare(*options)
    assert (status, cases["time_area"]["worse"]) == (1, ["output"])
    assert result["packages"] == {"doubling": ["1.0", "2.0"], "halving": ["1.0", "1.3"]}
    assert "The cause is halving 1.3." in result["answer"]
    assert len([*cache_root().glob("releases/*/[a-z]*")]) == 2
    probe = on_the_path(index[1]) + "import halving; print(halving.half(3))"
    assert python("-c", probe).stdout == "1.5\n"


@pytest.mark.slow
def test_a_slower_release_is_found(shapes):
    status, result, cases = shapes.compare("--upgrade", "halving<1")
    assert (status, cases["time_area"]["worse"]) == (1, ["time"])
    assert "The cause is halving 0.9." in result["answer"]


def test_a_package_that_no_case_uses_is_not_verified(shapes):
    options = "--upgrade", "unused==2.0", "--upgrade", "doubling==1.0", "--no-timing"
    status, result, _ = shapes.compare(*options)
    assert (status, result["not_covered"]) == (0, ["no case uses unused"])
    assert result["remarks"] == ["doubling 1.0 is the installed release already."]


@pytest.mark.slow
def test_bisect_finds_the_release(shapes):
    done = shapes.run("bisect", "--upgrade", "halving", "--no-timing")
    assert done.stdout.startswith("bench.time_area changed its output at halving 1.2."), done.stderr
    assert "After halving 1.1" in done.stdout


def test_each_side_gets_what_it_declares(shapes):
    shapes.write({"requirements.txt": "halving==1.1\ndoubling\n"})
    shapes.commit()
    shapes.write({"requirements.txt": "halving>=1.2\ndoubling\n"})
    status, result, _ = shapes.compare("--no-timing")
    assert (status, result["packages"]) == (1, {"halving": ["1.1", "1.3"]})
    assert result["cause"] == "The cause is halving 1.3"
    status, result, _ = shapes.compare("--no-timing", "--keep-packages")
    assert (status, result["decision"]) == (0, "not verified")
    assert result["not_covered"] == [
        "requirements.txt: its packages were not installed, as the installed packages were kept"
    ]


@pytest.mark.slow
def test_bisect_gives_each_commit_what_it_declares(shapes):
    commits = []
    for version in "1.1", "1.2", "1.3":
        shapes.write({"requirements.txt": f"halving=={version}\ndoubling\n"})
        commits.append(shapes.commit())
    done = shapes.run("bisect", "HEAD~3", "HEAD", "--bench", "area", "--no-timing", "--json")
    assert json.loads(done.stdout)["commit"] == commits[1]


def test_a_name_is_not_upgraded_from_pypi_where_it_may_be_private(shapes, monkeypatch):
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    shapes.write({"requirements.txt": "--find-links wheels\nhalving\n"})
    shapes.commit()
    done = shapes.run("compare", "HEAD", "--upgrade", "halving")
    assert done.returncode == 2
    assert "Set PIP_INDEX_URL" in done.stderr


def test_a_package_that_comes_from_an_address_is_not_upgraded_from_pypi(shapes, monkeypatch):
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    shapes.write({"requirements.txt": "halving @ git+https://lab.invalid/halving.git\n"})
    shapes.commit()
    done = shapes.run("compare", "HEAD", "--upgrade", "halving")
    assert done.returncode == 2
    assert "halving comes from an address" in done.stderr


@pytest.mark.slow
def test_a_new_dependency_is_installed_and_is_not_blamed_for_the_code(shapes):
    shapes.write({"requirements.txt": "halving==1.0\ndoubling\ntripling\n"})
    shapes.edit("shapes.py", "doubling.double", "__import__('tripling').triple")
    status, result, cases = shapes.compare("--no-timing")
    assert (status, cases["time_area"]["worse"]) == (1, ["output"])
    assert result["packages"] == {"tripling": [None, "1.0"]}
    assert "change to the code" in result["cause"]


def test_a_loader_is_compared_across_an_upgrade(shapes):
    shapes.write({"train.py": "import shapes\nloader = [shapes.area(n) for n in range(9)]\n"})
    shapes.commit()
    options = "--loader", "train.py:loader", "--upgrade", "halving==1.2", "--no-timing", "--json"
    [case] = json.loads(shapes.run("compare", "HEAD", *options).stdout)["cases"]
    assert "0.0 (float64) became 0 (int64)" in case["output_difference"]


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("compare HEAD --upgrade halving==7", "halving==7 cannot be installed: No matching"),
        ("compare HEAD --upgrade halving=1.2", "NAME==VERSION"),
        ("compare HEAD --upgrade halving --upgrade Halving==1.1", "names halving twice"),
        ("bisect --upgrade tripling", "not installed"),
        ("bisect HEAD~ HEAD --upgrade halving", "Leave HEAD out"),
    ],
)
def test_a_wrong_upgrade_is_a_clear_error(shapes, arguments, words):
    done = shapes.run(*arguments.split())
    assert done.returncode == 2
    assert words in done.stderr
