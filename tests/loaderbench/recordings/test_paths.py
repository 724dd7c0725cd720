"""The library sees the path that training gives it, and what it adds never reaches a recording."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from loaderbench.errors import Skip, UserError
from loaderbench.project.library import choose
from loaderbench.recordings import overlay
from loaderbench.recordings.prepare import checked, prepared

# As experanto does, it saves an index in the screen's folder. It fails under any other path.
OPENING = """
        if root_folder != {path!r}:
            raise ValueError(f"the path is {{root_folder}}")
        index = Path(root_folder, "screen", "combined_meta.json")
        if not index.exists():
            index.write_text("{{}}")
        assert index.read_text() == "{{}}"
"""


@pytest.fixture
def lab(session, tmp_path, monkeypatch):
    """The current folder, with the session as data/mouse1, and `link` as a link to `data`."""
    (tmp_path / "data").mkdir()
    session.rename(tmp_path / "data/mouse1")
    (tmp_path / "link").symlink_to("data")
    (tmp_path / "alias").symlink_to("data/mouse1")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def configured(table, **sections):
    config = checked([Path("data/mouse1")], None)[1]
    filters = {"own": {"__target__": "own.filter", "table": table}}
    config["dataset"]["modality_config"]["responses"]["filters"] = filters
    Path("train.yaml").write_text(yaml.safe_dump(config | sections))
    return Path("train.yaml")


def listing(folder):
    return {file: file.lstat().st_mtime_ns for file in folder.rglob("*")}


@pytest.mark.parametrize(
    "typed, table, sections, expected",
    [
        ("data/mouse1", {}, {}, "data/mouse1"),
        ("link/mouse1/", {}, {}, "link/mouse1"),
        ("link", {}, {}, "link/mouse1"),
        ("link/../data/mouse1", {}, {}, "link/../data/mouse1"),
        ("data/mouse1", {"TOP/link/mouse1": 1}, {}, "TOP/link/mouse1"),
        ("TOP/data", {"./link/mouse1/": 1}, {}, "./link/mouse1/"),
        ("data/mouse1", {"TOP/link/mouse1/responses": 1}, {}, "TOP/link/mouse1"),
        ("data/mouse1", ["${root}/mouse1"], {"root": "TOP/link"}, "TOP/link/mouse1"),
        ("data/mouse1", {}, {"root": "link", "paths": ["${root}/mouse1"]}, "link/mouse1"),
        ("data/mouse1", {"link/mouse1": 1}, {"paths": ["TOP/data/mouse1"]}, "link/mouse1"),
        ("link/mouse1", {"data/mouse1": 1, "link/mouse1": 2}, {}, "link/mouse1"),
        ("data/mouse1", {"mouse1": 1}, {"out": "."}, "data/mouse1"),
        ("data/mouse1", {"alias": 1}, {}, "alias"),
        ("data/mouse1", {"alias": 1}, {"paths": ["TOP/alias"]}, "TOP/alias"),
    ],
)
def test_the_path_is_the_configurations_or_else_the_typed_one(
    lab, typed, table, sections, expected
):
    text = json.dumps([typed, table, sections, expected]).replace("TOP", str(lab))
    typed, table, sections, expected = json.loads(text)
    with prepared([Path(typed)], configured(table, **sections)) as found:
        assert found.paths(found.scratch) == [expected]
        assert found.notes == []


def test_a_choice_between_spellings_is_left_to_the_user(lab):
    file = configured({"data/mouse1": 1, "link/mouse1": 2})
    with pytest.raises(UserError, match="in several ways: data/mouse1, link/mouse1"):
        checked([lab / "data/mouse1"], file)


def test_a_table_for_a_copy_elsewhere_is_noted(lab):
    [note] = checked([Path("data/mouse1")], configured({"/cluster/mouse1": 1}))[2]
    assert "/cluster/mouse1, which is not the session data/mouse1" in note


def test_a_case_is_skipped_if_experanto_would_drop_one_of_its_sessions(lab):
    for name in "dynamic1-Video-a", "dynamic1-Video-b":
        (lab / name).symlink_to(shutil.copytree("data/mouse1", f"data/{name}"))
    with prepared(sorted(lab.glob("dynamic*"))) as found, pytest.raises(Skip, match="same key"):
        found.sessions(2, found.config())


@pytest.mark.parametrize("device_is_a_link", [False, True])
def test_what_is_added_to_a_recording_is_found_again_and_kept_elsewhere(lab, device_is_a_link):
    session, usual = Path("link/mouse1"), open
    if device_is_a_link:
        (session / "screen").rename("stimuli")
        (session / "screen").symlink_to(lab / "stimuli")
    before = listing(lab / "data") | listing(lab / "stimuli")
    with prepared([session]) as found:
        found.paths(found.scratch)
        (session / "screen/cache/deep").mkdir(parents=True)
        np.save(session / "screen/cache/deep/partial.npy", np.arange(3))
        os.replace(session / "screen/cache/deep/partial.npy", session / "kept.npy")
        assert np.load(lab / "data/mouse1/kept.npy", mmap_mode="r").tolist() == [0, 1, 2]
        assert os.listdir(session.resolve() / "screen/cache") == ["deep"]
        Path("beside.txt").touch()
        with overlay.lifted():
            assert not (session / "kept.npy").exists()
    assert open is usual
    assert Path("beside.txt").exists()
    assert listing(lab / "data") | listing(lab / "stimuli") == before


@pytest.fixture
def particular_library(lab, clone, home):
    choose(clone).save(home)
    file = clone / "refanto/datasets.py"
    line = "        self._experiment = Experiment(root_folder, modality_config, cache_data)\n"
    file.write_text(file.read_text().replace(line, line + OPENING.format(path="link/mouse1")))


@pytest.mark.parametrize(
    "command, without",
    [
        (["loader", "--batches", "2"], ["mounts", "landlock"]),
        (["profile", "-b", r"\.Item.*False"], ["mounts"]),
    ],
)
def test_commands_give_the_path_and_leave_the_recording_as_it_is(
    command_without, lab, particular_library, command, without
):
    before = listing(lab / "data")
    done = command_without(without, *command, "--data", "link/mouse1/", cwd=lab)
    assert done.returncode == 0, done.stdout + done.stderr
    assert listing(lab / "data") == before


def test_loader_and_compare_use_the_chosen_clone(loaderbench, lab, particular_library, clone):
    """The edit fails only once the session has been opened by its path, and has got its index."""
    file, config = clone / "refanto/datasets.py", checked([Path("data/mouse1")], None)[1]
    config["dataloader"]["num_workers"] = 0
    Path("train.yaml").write_text(yaml.safe_dump(config))
    line = '        item["timestamps"] = timestamps\n'
    added = '        if "treadmill" not in item:\n            raise ValueError("edited")\n'
    file.write_text(file.read_text().replace(line, line + added))
    shutil.rmtree("data/mouse1/treadmill")
    before = listing(lab / "data")
    done = loaderbench("loader", "--data", "link/mouse1/", "--config", "train.yaml", cwd=lab)
    assert done.returncode == 2
    assert "ValueError: edited" in done.stderr
    assert " refanto/datasets.py" in done.stderr  # and not by its temporary copy
    done = loaderbench("compare", "HEAD", "-b", r"\.Item.*False", "--data", "link/mouse1", cwd=lab)
    assert done.returncode == 1
    assert "edited" in done.stdout
    assert listing(lab / "data") == before
