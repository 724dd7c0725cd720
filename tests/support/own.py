"""A project of a user's own, with its asv suite."""

import json
import re
import textwrap

import pytest

from loaderbench.git import git


class OwnProject:
    """A git repository with a package and a plain asv suite, and an old configuration."""

    CONFIGURATION = """{
        // As it was left years ago.
        "version": 1, "project": "shapes", "repo": "https://example.invalid/shapes.git",
        "pythons": ["2.7"], "environment_type": "conda", "branches": ["trunk"],
    }"""

    def __init__(self, top, commit, loaderbench):
        self.top, self._commit, self._loaderbench = top, commit, loaderbench
        top.mkdir(parents=True)
        git(top, "init", "--quiet")
        self.write(
            {"asv_bench/asv.conf.json": self.CONFIGURATION, ".gitignore": "*.so\n_version.py\n"}
        )
        self.write({"asv_bench/benchmarks/__init__.py": ""})

    def write(self, files):
        for name, text in files.items():
            (self.top / name).parent.mkdir(parents=True, exist_ok=True)
            (self.top / name).write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        text = (self.top / name).read_text()
        assert text.count(old) == 1
        (self.top / name).write_text(text.replace(old, new))

    def commit(self):
        return self._commit(self.top)

    def run(self, *arguments, env=None):
        """Runs a command in the repository, and holds it to leaving the user's files alone."""

        def files():
            found = (path for path in self.top.rglob("*") if path.is_file())
            return {path: path.stat().st_mtime_ns for path in found if ".asv" not in path.parts}

        before = files()
        done = self._loaderbench(*arguments, cwd=self.top, env=env)
        assert files() == before
        return done

    def compare(self, *options, base="HEAD", env=None):
        """The exit status, the whole result, and each case by the last part of its name."""
        done = self.run("compare", base, "--json", *options, env=env)
        assert done.stdout, done.stderr
        result = json.loads(done.stdout)
        cases = {re.sub(r"^[\w.]*\.", "", case["name"]): case for case in result["cases"]}
        return done.returncode, result, cases


@pytest.fixture
def own(tmp_path, commit, loaderbench, monkeypatch):
    monkeypatch.setenv("LOADERBENCH_CACHE", str(tmp_path / "cache"))
    return OwnProject(tmp_path / "my projects/shapes", commit, loaderbench)
