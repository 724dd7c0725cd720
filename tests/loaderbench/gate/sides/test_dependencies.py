"""What two revisions declare differently, in each kind of file."""

import pytest

from loaderbench.gate.sides import dependencies

INSTALLED = {"numpy": "2.0.0", "opencv-python": "4.0"}
UV = """
[[package]]
name = "mine"
version = "0.{0}"
source = {{ editable = "." }}
[[package]]
name = "numpy"
version = "0.1"
source = {{ registry = "an index" }}
resolution-markers = ["python_full_version < '3.0'"]
[[package]]
name = "numpy"
version = "{0}"
source = {{ registry = "an index" }}
resolution-markers = ["python_full_version >= '3.0'"]
"""
FILES = {
    "requirements.txt": "\ufeff# pinned\r\nNumPy == {}  # why\r\n-r other.txt\r\n",
    "requirements/base.txt": "numpy=={} \\\n    --hash=sha256:00\nnumpy==1; python_version < '3'",
    "pyproject.toml": '[project]\nversion = "{0}"\ndependencies = ["numpy[all]=={0}"]',
    "setup.cfg": "[options]\ninstall_requires =\n    numpy=={}\n    rich",
    "uv.lock": UV,
    "poetry.lock": '[[package]]\nname = "numpy"\nversion = "{}"',
    "pylock.toml": '[[packages]]\nname = "numpy"\nversion = "{}"',
    "Pipfile.lock": '{{"default": {{"numpy": {{"version": "=={}"}}}}}}',
}


@pytest.fixture
def between(tmp_path):
    def run(base, head):
        for side, files in ("base", base), ("head", head):
            for name, text in files.items():
                (tmp_path / side / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / side / name).write_bytes(text.encode())
        return dependencies.between(tmp_path / "base", tmp_path / "head")

    return run


@pytest.mark.parametrize("file", FILES)
def test_each_side_is_given_its_own_version(between, file):
    found = between({file: FILES[file].format("1.26")}, {file: FILES[file].format("2.3")})
    assert found.requirements(INSTALLED) == (["numpy==1.26"], ["numpy==2.3"])
    assert found.unread == []


def test_a_lock_file_has_the_say(between):
    base, head = (
        {"uv.lock": UV.format(locked), "requirements.txt": f"numpy>={least}"}
        for locked, least in (("2.0.0", "1"), ("2.3", "2.1"))
    )
    assert between(base, head).requirements(INSTALLED) == ([], ["numpy==2.3"])


def test_nothing_is_installed_for_a_bound_that_holds_an_extra_or_another_opencv(between):
    head = {
        "requirements.txt": "numpy>=1.22\nopencv-python-headless",
        "requirements/docs.txt": "sphinx==9",
    }
    found = between({"requirements.txt": "numpy>=1.20"}, head)
    assert found.requirements(INSTALLED) == ([], [])
    assert len(found.dependencies) == 3


@pytest.mark.parametrize(
    "file, text",
    [
        ("setup.py", "setup(install_requires=['numpy=={}'])"),
        ("requirements.txt", "numpy @ file:///numpy-{}.whl"),
        ("pyproject.toml", '[tool.poetry.dependencies]\nnumpy = "^{}"'),
        ("pyproject.toml", "[project\n{}"),
        ("poetry.lock", '[[package]]\nname = "numpy"\nversion = "{}"\nsource = {{type = "git"}}'),
    ],
)
def test_what_cannot_be_followed_is_named(between, file, text):
    found = between({file: text.format("1.26")}, {file: text.format("2.3")})
    assert (found.dependencies, found.unread) == ([], [file])


@pytest.mark.parametrize("file", ["pyproject.toml", "setup.cfg", "uv.lock", "Pipfile.lock"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_malformed_file_neither_adds_nor_drops_a_package(between, file, order):
    text = FILES[file].format("1.26")
    found = between(*[{file: text}, {file: f"<<<<<<< HEAD\n{text}"}][::order])
    assert (found.dependencies, found.unread) == ([], [file])
