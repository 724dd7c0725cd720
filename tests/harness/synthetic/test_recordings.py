import hashlib
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from harness import synthetic
from harness.library import REFERENCE
from loaderbench.errors import UserError

SMOKE = synthetic.SIZES["smoke"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): hashlib.md5(path.read_bytes()).digest() for path in files}


def test_the_command_writes_every_modality_and_the_seed_decides_the_bytes(loaderbench, tmp_path):
    for name, seed in [("a b", 0), ("again", 0), ("other", 1)]:
        done = loaderbench("data", tmp_path / name, "--size", "smoke", "--seed", seed)
        assert done.returncode == 0
    assert contents(tmp_path / "a b") == contents(tmp_path / "again")
    assert contents(tmp_path / "a b") != contents(tmp_path / "other")
    devices = {path.name: {"interpolation": {}} for path in (tmp_path / "a b").glob("*/")}
    answer = REFERENCE.experiment(tmp_path / "a b", devices).interpolate(np.arange(2.0, 5.0))
    assert {name: values.shape for name, values in answer.items()} == {
        "screen": (3, 36, 64),
        "responses": (3, 64),
        "eye_tracker": (3, 4),
        "treadmill": (3, 1),
        "intervals": (3, 3),
        "spikes": (3, 64),
    }


def test_the_command_refuses_a_used_folder_and_an_unknown_size(loaderbench, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    used = loaderbench("data", tmp_path, "--size", "smoke")
    unknown = loaderbench("data", tmp_path / "new", "--size", "huge")
    assert (used.returncode, unknown.returncode) == (2, 2)
    assert "not an empty folder" in used.stderr
    assert "smoke, standard, large" in unknown.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_data_that_would_not_fit_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match=r"[\d.]+ [MG]B are free"):
        synthetic.write(synthetic.Sequence(seconds=1e12, signals=8000), tmp_path / "a/b")
    assert not list(tmp_path.iterdir())


def test_the_estimate_of_a_session_covers_its_size(tmp_path):
    session = synthetic.Session(SMOKE, complete=True)
    synthetic.write(session, tmp_path / "s")
    assert sum(p.stat().st_size for p in tmp_path.rglob("*") if p.is_file()) <= session.nbytes


def test_frames_compress_like_video_and_not_like_noise_or_a_still(tmp_path):
    clip = synthetic.Clip("h264", 60, 144, 256)
    synthetic.write(clip, tmp_path / "clip")
    assert 10 < clip.pixels().nbytes / (tmp_path / "clip/clip.mp4").stat().st_size < 200


def test_encoded_trials_show_the_same_frames(tmp_path):
    times, frames = np.arange(1.0, 8.0, 0.1), []
    for encoded in (False, True):
        synthetic.write(SMOKE.screen(encoded=encoded), tmp_path / str(encoded))
        frames.append(REFERENCE.interpolator(tmp_path / str(encoded)).interpolate(times))
    assert np.abs(frames[0] - frames[1]).mean() < 3


def test_memory_does_not_grow_with_the_duration(tmp_path):
    short, peaks = synthetic.Sequence(seconds=300, signals=1000), []
    for spec in (short, replace(short, seconds=3000)):
        tracemalloc.start()
        synthetic.write(spec, tmp_path / str(spec.seconds))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_the_cache_writes_once_and_keeps_unlike_specs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("LOADERBENCH_CACHE", str(tmp_path))
    spec = synthetic.Intervals(10)
    (synthetic.cached(spec) / "mark").touch()
    assert (synthetic.cached(spec) / "mark").exists()
    assert not (synthetic.cached(replace(spec, seed=1)) / "mark").exists()
