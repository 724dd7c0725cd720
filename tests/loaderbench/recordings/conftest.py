import shutil
from pathlib import Path

import pytest
import yaml

from harness import synthetic
from loaderbench.recordings.prepare import checked
from tests.support.launching import after


@pytest.fixture
def session(tmp_path, home):
    """A session of the user's own, which a test may damage."""
    return shutil.copytree(synthetic.sessions(1)[0], tmp_path / "mes séances" / "souris 1")


@pytest.fixture
def command_without(python, kernel_without):
    """Runs the command where the kernel lacks some of its means of protection."""

    def run(mechanisms, *arguments, **options):
        restriction = Path(kernel_without(*mechanisms)["PYTHONPATH"], "sitecustomize.py")
        done = python(*after(restriction.read_text(), *arguments), **options)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def config_file(session, tmp_path):
    """Saves the sensible configuration for the session, with other loader settings."""
    config = checked([session], None)[1]

    def save(**loading):
        file = tmp_path / "train.yaml"
        file.write_text(yaml.safe_dump(config | {"dataloader": config["dataloader"] | loading}))
        return file

    return save
