import shutil

import pytest
import yaml

from harness import synthetic
from loaderbench.recordings.prepare import checked


@pytest.fixture
def session(tmp_path, home):
    """A session of the user's own, which a test may damage."""
    return shutil.copytree(synthetic.sessions(1)[0], tmp_path / "mes séances" / "souris 1")


@pytest.fixture
def config_file(session, tmp_path):
    """Saves the sensible configuration for the session, with other loader settings."""
    config = checked([session], None)[1]

    def save(**loading):
        file = tmp_path / "train.yaml"
        file.write_text(yaml.safe_dump(config | {"dataloader": config["dataloader"] | loading}))
        return file

    return save
