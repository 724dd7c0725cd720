"""What real pip and uv give two sides, from a public and a private index on this machine."""

import hashlib
import http.server
import json
import os
import runpy
import subprocess
import sys
import sysconfig
import threading
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from loaderbench.errors import UserError
from loaderbench.gate.answer import package_gaps
from loaderbench.gate.sides import Package, Side, build, declarations, indexes, installer, locks
from loaderbench.gate.sides.layout import Layout
from loaderbench.gate.sides.read_only import Protection
from loaderbench.gate.sides.unpinned import unpinned
from loaderbench.git import git
from loaderbench.progress import silent
from tests.support.forkserver import ForkServer

FAST = 'Provides-Extra: fast\nRequires-Dist: accel; extra == "fast"\n'
RELEASES = [
    *(("public", "dep", version, FAST) for version in "123"),
    *(("public", name, "1", "") for name in ("accel", "huge", "mine")),
    ("public", "needy", "1", "Requires-Dist: accel\n"),
    *(("private", "dep", version, "") for version in "12"),
]
PROJECT = '[project]\nname = "mine"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = {}\n'
UV_INDEX = '[[tool.uv.index]]\nname = "lab"\nurl = "PRIVATE"\n'


def write_wheel(folder, name, version, origin, metadata=""):
    folder.mkdir(parents=True, exist_ok=True)
    about, file = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    files = {
        f"{name}.py": f"ORIGIN = '{origin} {version}'\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    with zipfile.ZipFile(file, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return file


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    top, asked = tmp_path_factory.mktemp("indexes"), []
    for origin, name, version, metadata in RELEASES:
        file = write_wheel(top / origin / name, name, version, origin, metadata)
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        with file.with_name("index.html").open("a") as page:
            page.write(f'<a href="{file.name}#sha256={digest}">{file.name}</a>\n')

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=top)

        def log_request(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        url, cache = f"http://127.0.0.1:{server.server_port}", tmp_path_factory.mktemp("cache")
        yield SimpleNamespace(url=url, asked=asked, top=top, cache=cache)
        server.shutdown()
        thread.join()


class Revisions:
    """A repository whose revisions are folders. They run in a Python that has only `installed`."""

    protection = Protection()

    def __init__(self, top, served):
        self.clone, self.served, self.subfolder, self.installed = top, served, Path(), {}

    @contextmanager
    def side(self, revision, new_files=False):
        yield Side(self.clone / revision, (), subfolder=self.subfolder)

    def interpreter(self):
        return sys.executable, os.environ | {"PYTHONPATH": str(self.clone / "site")}

    def install(self, name, version, origin=None, by="pip"):
        self.installed[name] = version
        file = self.served.top / f"public/{name}/{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(file) as wheel:
            wheel.extractall(self.clone / "site")
        about = self.clone / f"site/{name}-{version}.dist-info"
        (about / "INSTALLER").write_text(f"{by}\n")
        if origin:
            (about / "direct_url.json").write_text(json.dumps({"url": origin, "dir_info": {}}))

    def write(self, files, base="", head=""):
        """`@@` in a file stands for the text of each side."""
        for side, own in ("base", base), ("head", head):
            for name, text in files.items():
                (file := self.clone / side / name).parent.mkdir(parents=True, exist_ok=True)
                text = text.replace("@@", own).replace("PRIVATE", f"{self.served.url}/private")
                file.write_bytes(text.encode())

    def lock(self, *options):
        for side in "base", "head":
            command = sys.executable, "-m", "uv", "lock", "--quiet", "--no-cache", *options
            index = {"UV_DEFAULT_INDEX": f"{self.served.url}/public", "UV_PYTHON": sys.executable}
            subprocess.run(command, cwd=self.clone / side, env=os.environ | index, check=True)

    def follow(self, install=True):
        """Return where each side's packages came from, and what is unmet."""
        self.served.asked.clear()
        layout = Layout(self, lambda: self.installed, silent)
        provision = layout.provide("base", "head") if install else None
        origins = [
            {
                name: runpy.run_path(one.folder / f"{name}.py")["ORIGIN"]
                for name, one in side.items()
            }
            for side in (provision.packages if provision else ({}, {}))
        ]
        with layout.sides("base", "head") as sides:
            return *origins, [f"{one.file}: {one.cause}" for one in layout.unmet(*sides)]

    def changed_files(self):
        with self.side("base") as base, self.side("head") as head:
            return declarations.changed_files(base, head)

    @property
    def asked_in_public(self):
        return [path for path in self.served.asked if path.startswith("/public/dep")]


@pytest.fixture(scope="module")
def run_in_a_fork():
    """Stands for `subprocess.run` in the installer. Most of a run of pip is its imports."""
    server = ForkServer(["warm_pip"])

    def run(command, env, cwd, **_):
        env = dict(env)
        paths = [*filter(None, env.pop("PYTHONPATH", "").split(os.pathsep))]
        code = f"import sys; sys.path[:0] = {paths!r}\n"
        if command[3] == "pip":  # which would read each of our own packages' metadata
            code += f"sys.path.remove({sysconfig.get_path('purelib')!r})\n"
        code += command[2]
        return server.run(["-c", code, *command[3:]], cwd, env)

    yield run
    server.close()


@pytest.fixture
def revisions(tmp_path, served, run_in_a_fork, monkeypatch):
    forking = SimpleNamespace(run=run_in_a_fork, DEVNULL=subprocess.DEVNULL)
    monkeypatch.setattr(installer, "subprocess", forking)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{served.url}/public")
    monkeypatch.setenv("LOADERBENCH_CACHE", str(served.cache))  # so that tests meet others' files
    return Revisions(tmp_path, served)


PINNED = {
    "saved on Windows": {"requirements.txt": "\ufeff# pinned\r\nDep == @@  # why\r\n"},
    "included": {"requirements.txt": "-r .deps/base.in\n", ".deps/base.in": "dep==@@\n"},
    "constrained": {"requirements.txt": "-c pins.txt\ndep\n", "pins.txt": "dep==@@\nhuge==1\n"},
    "project": {"pyproject.toml": PROJECT.format('["dep==@@", "huge", "no; os_name == \'nt\'"]')},
}


@pytest.mark.parametrize("files", PINNED.values(), ids=PINNED)
def test_each_side_gets_its_own_release_and_nothing_that_is_the_same(revisions, files):
    revisions.write(files, "1", "2")
    assert revisions.follow() == ({"dep": "public 1"}, {"dep": "public 2"}, [])
    assert revisions.changed_files() == files.keys()


def test_an_extra_of_an_installed_package_is_installed(revisions):
    revisions.install("dep", "1")
    revisions.write({"pyproject.toml": PROJECT.format('["dep@@"]')}, "", "[fast]")
    assert revisions.follow() == ({}, {"accel": "public 1"}, [])


def test_what_a_new_package_needs_is_given_to_both_sides(revisions):
    revisions.write({"requirements.txt": "accel\nhuge\n@@"}, "", "needy")
    assert revisions.follow() == (
        {"accel": "public 1"},
        dict.fromkeys(["needy", "accel"], "public 1"),
        [],
    )


def test_a_project_in_a_subfolder_is_read_there(revisions):
    revisions.subfolder = Path("python")
    revisions.install("dep", "1")
    revisions.write({"python/pyproject.toml": PROJECT.format('["dep==@@"]')}, "1", "2")
    assert revisions.follow() == ({}, {"dep": "public 2"}, [])


@pytest.mark.parametrize("table", ["project.optional-dependencies", "dependency-groups"])
def test_optional_sets_are_resolved_apart_and_may_name_the_project(revisions, table):
    revisions.install("dep", "1")
    sets = f'[{table}]\nold = ["dep<2"]\nnew = ["dep>=@@", "mine"]\n'
    revisions.write({"pyproject.toml": PROJECT.format("[]") + sets}, "1", "2")
    assert revisions.follow() == ({}, {"dep": "public 3"}, [])
    assert "/public/mine/" not in revisions.served.asked


def test_an_optional_package_that_is_not_installed_stays_out(revisions):
    revisions.write({"requirements/docs.txt": "dep==@@"}, "1", "2")
    unmet = "requirements/docs.txt: it changes what is optional and not installed here: dep"
    assert revisions.follow() == ({}, {}, [unmet])


def test_a_build_backend_is_asked_for_dynamic_dependencies(revisions):
    backend = """
import pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    pathlib.Path("litter").touch()
    (about := pathlib.Path(folder, "mine-1.dist-info")).mkdir()
    (about / "METADATA").write_text(
        "Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\nRequires-Dist: dep==@@\\n"
    )
    return about.name
"""
    system = '[build-system]\nrequires = []\nbuild-backend = "setup"\nbackend-path = ["."]\n'
    revisions.install("dep", "1")
    revisions.write({"pyproject.toml": system, "setup.py": backend}, "1", "2")
    assert revisions.follow() == ({}, {"dep": "public 2"}, [])
    assert not (revisions.clone / "head/litter").exists()
    assert "setup.py" not in revisions.changed_files()  # It is code too.


def test_a_pinned_file_has_the_say_over_a_bound(revisions):
    revisions.install("dep", "1")
    files = {"requirements.txt": "dep==@@", "pyproject.toml": PROJECT.format('["dep>=@@"]')}
    revisions.write(files, "1", "2")
    assert revisions.follow() == ({}, {"dep": "public 2"}, [])


def test_files_that_contradict_each_other_are_named(revisions):
    revisions.install("dep", "1")
    revisions.write({"requirements.txt": "dep==@@"}, "1", "2")
    revisions.write({"pyproject.toml": PROJECT.format('["dep>=@@"]')}, "1", "3")
    unmet = "pyproject.toml: it asks for another release of dep than requirements.txt"
    assert revisions.follow() == ({}, {"dep": "public 2"}, [unmet])


@pytest.mark.parametrize("option", ["--index-url", "--extra-index-url", "--find-links"])
def test_a_files_own_index_is_the_only_one_that_is_asked(revisions, option):
    revisions.install("dep", "1")
    index = f"{option} PRIVATE{'/dep/' if option == '--find-links' else ''}"
    revisions.write({"requirements.txt": "-r lab.txt\ndep>=@@", "lab.txt": index}, "1", "2")
    assert revisions.follow() == ({}, {"dep": "private 2"}, [])
    assert revisions.asked_in_public == []


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": PROJECT.format('["dep==@@"]') + UV_INDEX},
        {"pyproject.toml": PROJECT.format('["dep==@@"]') + '[tool.uv.sources]\ndep.path = "../a"'},
        {"pyproject.toml": PROJECT.format('["dep==@@"]'), "uv.toml": 'index-url = "PRIVATE"'},
        {"pyproject.toml": PROJECT.format('["dep==@@"]'), "requirements.txt": "-i PRIVATE"},
        {
            "requirements.txt": "dep==@@",
            "pyproject.toml": '[[tool.poetry.source]]\nurl = "PRIVATE"',
        },
    ],
)
def test_a_name_that_may_be_private_is_not_looked_up_in_public(revisions, files):
    revisions.write(files, "1", "2")
    old, new, [unmet] = revisions.follow()
    assert (old, new) == ({}, {})
    assert "PyPI was not asked" in unmet
    assert revisions.served.asked == []


@pytest.mark.parametrize(
    "files",
    [
        {"uv.toml": 'index-url = "PRIVATE"'},
        {"requirements.in": "--extra-index-url PRIVATE\ndep"},
        {"requirements/base.in": "-i PRIVATE\ndep"},
        {"requirements-lab.txt": "--extra-index-url PRIVATE --an-option-of-a-newer-pip"},
        {"Pipfile": '[[source]]\nurl = "PRIVATE"'},
        {"pdm.toml": '[pypi.lab]\nurl = "PRIVATE"'},
        {"pyproject.toml": '[[tool.rye.sources]]\nurl = "PRIVATE"'},
        {"pyproject.toml": f"<<<<<<< HEAD\n{UV_INDEX}"},
        {"environment.yml": "dependencies:\n- pip:\n  - --extra-index-url PRIVATE"},
        {"pip.conf": "[global]\nextra-index-url = PRIVATE"},
    ],
)
def test_a_private_index_is_found_wherever_a_project_names_it(revisions, files):
    revisions.write(files)
    assert indexes.private_in(Side(revisions.clone / "head", ())) == [*files][0]


def test_public_indexes_are_not_taken_for_private_ones(revisions):
    files = {
        "Pipfile": '[[source]]\nurl = "https://pypi.org/simple"',
        "environment.yml": "- pip:\n  - -f https://download.pytorch.org/whl\n  - scikit-image",
    }
    revisions.write(files)
    assert indexes.private_in(Side(revisions.clone / "head", ())) is None


def test_an_index_that_only_uv_is_told_of_is_private(revisions, monkeypatch):
    side = Side(revisions.clone, ())
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{revisions.served.url}/public/")  # as pip's
    assert indexes.private_in(side) is None
    monkeypatch.setenv("UV_INDEX", f"{revisions.served.url}/private")
    assert indexes.private_in(side) == "UV_INDEX"


@pytest.mark.parametrize(
    "other, allowed",
    [
        ("https://pypi.org/simple", False),
        ("https://mirror.invalid/simple", False),
        ("https://download.pytorch.org/whl", True),
    ],
)
def test_a_private_index_is_not_asked_beside_one_that_may_be_open_to_all(other, allowed):
    lines = declarations.RequirementLines(indexes=[other, "file:///lab"])
    assert locks.indexes_for(lines, is_private=False).any_index == allowed


@pytest.mark.parametrize(
    "origin, files",
    [
        ("file:///home/me/dep", {}),
        (None, {"requirements.txt": "dep @ git+https://lab.invalid/dep.git@v1"}),
        (None, {"requirements.txt": "git+https://lab.invalid/dep.git@v1"}),
        (None, {"requirements-dev.txt": "-e ../dep"}),
        (None, {"setup.py": "setup(install_requires=['Dep @ https://lab.invalid/dep.zip'])"}),
    ],
)
def test_a_package_that_comes_from_an_address_is_taken_from_no_index(revisions, origin, files):
    if origin:
        revisions.install("dep", "1", origin)
    revisions.write({"pyproject.toml": PROJECT.format('["dep>=@@"]'), **files}, "1", "2")
    old, new, [unmet] = revisions.follow()
    assert (old, new) == ({}, {})
    assert "No index may supply dep" in unmet
    assert not [path for path in revisions.asked_in_public if path.endswith(".whl")]


def test_such_a_package_does_not_keep_others_from_the_index(revisions):
    revisions.install("dep", "1", "file:///home/me/dep")
    revisions.install("accel", "1", "file:///conda/work", by="conda")
    revisions.install("mine", "1", "file:///another/clone")
    project = PROJECT.replace('version = "1"', 'version = "2"').format('["dep", @@]')
    revisions.write({"pyproject.toml": project}, "", '"huge"')
    assert revisions.follow() == ({}, {"huge": "public 1"}, [])
    layout = Layout(revisions, dict, silent)
    assert "accel" not in layout.addressed(Side(revisions.clone / "head", ()))


def test_a_change_may_itself_move_a_package_from_an_address_to_the_index(revisions):
    revisions.install("dep", "1", "file:///home/me/dep")
    address = f" @ {revisions.served.url}/private/dep/dep-1-py3-none-any.whl"
    revisions.write({"requirements.txt": "dep@@"}, address, "==2")
    assert revisions.follow() == ({"dep": "private 1"}, {"dep": "public 2"}, [])


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "dep @ @@"},
        {"requirements.txt": "@@"},
        {"pyproject.toml": PROJECT.format('["dep @ @@"]')},
    ],
)
def test_another_address_is_installed_though_its_version_is_the_installed_one(revisions, files):
    revisions.install("dep", "1")
    address = f"{revisions.served.url}/{{}}/dep/dep-1-py3-none-any.whl"
    revisions.write(files, address.format("public"), address.format("private"))
    assert revisions.follow() == ({"dep": "public 1"}, {"dep": "private 1"}, [])


def test_a_build_does_not_look_up_what_it_needs_where_that_may_be_private(revisions, monkeypatch):
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", f"{revisions.served.url}/public/dep/")
    revisions.write({"pyproject.toml": f'[build-system]\nrequires = ["dep"]\n{UV_INDEX}'})
    revisions.served.asked.clear()
    project = revisions.clone / "head"
    with pytest.raises(build.Failed, match="PyPI was not asked"):
        build._build(project, revisions.clone, "1", Side(project, ()))
    assert revisions.served.asked == []


def test_a_stale_lock_does_not_speak_for_the_project(revisions):
    revisions.install("dep", "1")
    revisions.write({"pyproject.toml": PROJECT.format('["dep==@@"]')}, "1", "2")
    revisions.lock()
    revisions.write({"pyproject.toml": PROJECT.format('["dep==@@"]')}, "1", "3")
    [unmet] = revisions.follow()[2]
    assert unmet.endswith("uv.lock does not hold dep==3")


def test_a_lifted_bound_is_covered_only_by_an_upgrade(revisions):
    revisions.install("dep", "1")
    revisions.write({"requirements.txt": "dep<@@"}, "2", "3")
    layout = Layout(revisions, lambda: revisions.installed, silent)
    with layout.sides("base", "head") as (base, head):
        assert len([*package_gaps.of_declarations(base, head, layout)]) == 1
        upgraded = replace(head, upgrades=(Package("dep", "2", Path(), ("dep",)),))
        assert [*package_gaps.of_declarations(base, upgraded, layout)] == []


def test_a_base_that_lacked_the_private_index_does_not_ask_in_public(revisions):
    revisions.write({"requirements.txt": "@@\ndep==2"}, "", "-i PRIVATE")
    old, new, unmet = revisions.follow()
    assert (old, new) == ({}, {"dep": "private 2"})
    assert "the base's packages were not installed" in unmet[-1]
    assert revisions.asked_in_public == []


def test_a_lock_gives_its_own_files_though_the_cache_has_that_name_and_version(revisions):
    revisions.install("dep", "2")
    revisions.write({"pyproject.toml": PROJECT.format('["dep==2", "huge"]') + "@@"}, "", UV_INDEX)
    revisions.lock()
    assert revisions.follow() == ({"dep": "public 2"}, {"dep": "private 2"}, [])


def test_a_lock_keeps_to_an_index_that_only_it_names(revisions):
    revisions.install("dep", "1")
    revisions.write({"pyproject.toml": PROJECT.format('["dep==@@"]')}, "1", "2")
    revisions.lock("--index", f"{revisions.served.url}/private")
    assert revisions.follow() == ({}, {"dep": "private 2"}, [])
    assert revisions.asked_in_public == []


def test_a_locks_group_is_followed_where_it_is_installed(revisions):
    revisions.install("dep", "1")
    group = "[dependency-groups]\ndev = [@@]"
    files = {"pyproject.toml": PROJECT.format("[]") + group}
    revisions.write(files, '"dep==1"', '"dep==2", "huge"')
    revisions.lock()
    unmet = "uv.lock: it changes what is optional and not installed here: huge"
    assert revisions.follow() == ({}, {"dep": "public 2"}, [unmet])


def test_a_lock_that_did_not_change_does_not_speak_for_the_project(revisions):
    revisions.install("dep", "1")
    revisions.write({"pyproject.toml": PROJECT.format('["dep==@@"]'), "uv.lock": "a = 1"}, "1", "2")
    assert revisions.follow() == ({}, {"dep": "public 2"}, [])


def test_another_folder_for_a_package_is_named(revisions):
    lock = 'lock-version = "1.0"\ncreated-by = "us"\n[[packages]]\nname = "dep"\n'
    revisions.write({"pylock.toml": lock + 'directory.path = "../@@"'}, "a", "b")
    [unmet] = revisions.follow()[2]
    assert "dep is a folder" in unmet


def test_a_file_that_is_not_the_locked_one_is_refused(revisions):
    wheel = 'url = "PRIVATE/dep/dep-@@-py3-none-any.whl", hashes.sha256 = "' + "@@" * 64 + '"'
    lock = 'lock-version = "1.0"\ncreated-by = "us"\n[[packages]]\nname = "dep"\nversion = "@@"\n'
    revisions.write({"pylock.toml": lock + f"wheels = [{{{wheel}}}]"}, "1", "2")
    old, new, [unmet] = revisions.follow()
    assert (old, new) == ({}, {})
    assert "DO NOT MATCH THE HASHES" in unmet


def test_a_wheel_in_the_repository_is_installed(revisions):
    revisions.write({"requirements.txt": "./wheels/dep-@@-py3-none-any.whl"}, "1", "2")
    for side, version in ("base", "1"), ("head", "2"):
        write_wheel(revisions.clone / side / "wheels", "dep", version, "own")
    assert revisions.follow() == ({"dep": "own 1"}, {"dep": "own 2"}, [])


@pytest.mark.parametrize(
    "files, base, head, cause",
    [
        ({"requirements.txt": "@@"}, "dep", "# dep", "it drops dep, but the head had that"),
        ({"requirements.txt": "dep@@"}, "[fast]", "", "it drops dep[fast], but"),
        ({"requirements.txt": "-i PRIVATE@@\ndep"}, "", "/new", "how packages are installed"),
        ({"requirements.txt": "@@\ndep"}, "", "--no-binary dep", "how packages are installed"),
        ({"requirements.txt": "dep==1 --hash=sha256:@@"}, "a" * 64, "b" * 64, "how packages are"),
        ({"requirements.txt": "dep@@"}, "<2", "", "allows newer releases of dep, but both"),
        ({"requirements.txt": "dep@@"}, "~=1.0.0", "~=1.0", "allows newer releases"),
        ({"requirements.txt": "dep@@"}, "==1", ">=1", "allows newer releases"),
        ({"requirements.txt": "-c c.txt\ndep", "c.txt": "@@"}, "dep!=3", "", "allows newer"),
        ({"setup.cfg": "[options]\ninstall_requires = dep==@@"}, "1", "2", "not installable"),
        ({"pyproject.toml": '[tool.poetry.dependencies]\ndep = "^@@"'}, "1", "2", "poetry.lock"),
        ({"requirements.txt": "dep==@@"}, "1", "7", "No matching distribution found for dep==7"),
        ({"requirements.txt": "@@dep"}, "", "<<<<<<< HEAD\n", "Invalid requirement"),
        ({"requirements.txt": "@@\ndep"}, "", "-r gone.txt", "gone.txt"),
        ({"pyproject.toml": "@@" + PROJECT.format("[]")}, "", "<<<<<<<", "not valid TOML"),
        ({"pyproject.toml": PROJECT.format("@@")}, "[]", '"dep"', "not a list"),
        ({"pyproject.toml": PROJECT.format('["dep@@"]')}, "", "=2", "malformed"),
        ({"pyproject.toml": '[project]\nname = "../a"\ndependencies = [@@]'}, "", '"a"', "name"),
        ({"pyproject.toml": PROJECT.format("[]"), "uv.lock": "@@"}, "a", "b", "not installed"),
        ({"environment.yml": "dependencies: [dep=@@]"}, "1", "2", "conda"),
    ],
)
def test_what_cannot_be_followed_is_named_with_its_cause(revisions, files, base, head, cause):
    revisions.install("dep", "1")
    revisions.install("accel", "1")
    revisions.write(files, base, head)
    old, new, [unmet] = revisions.follow()
    assert (old, new) == ({}, {})
    assert unmet.partition(":")[0] in files
    assert cause in unmet


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "dep==3\nhuge", "uv.lock": "a = 1", "labels.txt": "@@", "a.py": "@@"},
        {"requirements.txt": "dep==3  # since @@"},
        {"requirements.txt": "dep>=0.@@"},
        {"requirements.txt": "dep>=0.@@,<4,!=0.7"},
        {"requirements.txt": "dep==@@; os_name == 'nt'"},
        {"pyproject.toml": PROJECT.format('["huge"]') + "[tool.ruff]\nline-length = @@"},
        {"setup.cfg": "[options]\ninstall_requires = huge\n[flake8]\nmax-line-length = @@"},
    ],
)
def test_no_installer_runs_for_a_change_that_asks_for_nothing_new(revisions, monkeypatch, files):
    revisions.install("dep", "1")
    revisions.write(files, "1", "2")
    monkeypatch.setattr(installer, "subprocess", None)
    assert revisions.follow() == ({}, {}, [])
    assert revisions.follow(install=False) == ({}, {}, [])


def test_a_project_file_with_other_edits_still_needs_a_case(revisions):
    text = PROJECT.format('["dep>=@@"]') + '[build-system]\nrequires = ["cython==@@"]'
    revisions.write({"pyproject.toml": text}, "1", "2")
    assert revisions.changed_files() == set()


@pytest.mark.parametrize("lowest, ignored", [("9", {"pyproject.toml"}), ("99", set())])
def test_dropping_other_pythons_needs_no_case(revisions, lowest, ignored):
    revisions.write({"pyproject.toml": '[project]\nrequires-python = ">=3.@@"'}, "8", lowest)
    assert revisions.changed_files() == ignored


def test_declared_names_follow_includes_and_never_stand_for_private_packages(revisions, commit):
    revisions.write({"requirements.txt": "-r a.txt\nnumpy\n", "a.txt": "Dep[fast]>1\n"})
    git(clone := revisions.clone / "head", "init", "--quiet")
    commit(clone)
    assert unpinned(clone, ["numpy"]) == ["dep"]
    revisions.write({"requirements-lab.txt": "dep @ https://lab.invalid/dep.zip"})
    assert unpinned(clone, ["numpy"]) == []
    revisions.write({"a.txt": "-i PRIVATE\ndep\n"})
    with pytest.raises(UserError, match="stranger's package"):
        unpinned(clone, ["numpy"])


@pytest.mark.parametrize("pip_has_it", [True, False])
def test_a_source_of_uvs_is_private_unless_pip_has_it_too(
    revisions, monkeypatch, tmp_path, pip_has_it
):
    (wheels := tmp_path / "wheels").mkdir()
    monkeypatch.setenv("UV_FIND_LINKS", str(wheels))
    if pip_has_it:
        monkeypatch.setenv("PIP_FIND_LINKS", str(wheels))
    revisions.write({"requirements.txt": "dep==@@\n"}, "1", "2")
    revisions.follow()
    assert bool(revisions.asked_in_public) == pip_has_it
