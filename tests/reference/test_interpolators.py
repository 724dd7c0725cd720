"""Each interpolator against the plainest code that follows the format's rules."""

import math
import pickle
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import reference
from harness import synthetic
from reference.refanto import Interpolator
from reference.refanto.resize import resize

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@contextmanager
def device(files, **meta):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "meta").mkdir()
        (folder / "meta.yml").write_text(yaml.safe_dump(meta))
        for path, array in files.items():
            np.save(folder / path, array)
        yield folder


@given(
    rng=seeds,
    start=st.sampled_from([0.0, 1234.567]),
    rate=st.sampled_from([7.3, 8.0, 20.0]),
    dtype=st.sampled_from(["float32", "float64", "int16"]),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_sequences_follow_the_format(rng, start, rate, dtype, flags):
    shifted, linear, nans, keep_nans = flags
    data, end, step = rng.uniform(-99, 99, (30, 4)).astype(dtype), start + 30 / rate, 1.0 / rate
    if nans and dtype != "int16":
        data[rng.random(data.shape) < 0.05] = np.nan
    shifts = rng.random(4) * 2 / rate * shifted
    low, high = start + shifts.max(), end + shifts.min()
    on_samples = start + np.arange(30) / rate
    times = np.concatenate([rng.uniform(start - 1, end + 1, 50), on_samples, [low, high, np.nan]])

    rows, kept = [], []
    for place, time in enumerate(times):
        positions = [max(0, (time - shift - start) / step) for shift in shifts]
        if not low <= time <= high or (linear and max(positions) >= 29):
            continue
        kept.append(place)
        rows.append([])
        for column, position in zip(data.T.tolist(), positions, strict=True):
            row, weight = math.floor(position), position % 1
            if linear:
                rows[-1].append((1 - weight) * column[row] + weight * column[row + 1])
            else:
                rows[-1].append(column[min(row, 29)])
    expected = np.array(rows, np.float64 if linear else dtype)
    if linear and not keep_nans:
        expected = np.where(np.isnan(expected), np.nanmean(expected, axis=0), expected)

    meta = {"start_time": start, "end_time": end, "phase_shift_per_signal": shifted}
    files = {"data": data, "meta/phase_shifts": shifts}
    with device(files, modality="sequence", sampling_rate=rate, **meta) as folder:
        mode = "linear" if linear else "nearest_neighbor"
        opened = Interpolator.create(folder, interpolation_mode=mode, keep_nans=keep_nans)
        values, valid = opened.interpolate(times, return_valid=True)
    assert valid.tolist() == kept
    np.testing.assert_allclose(values, expected, atol=1e-9, strict=True)


@pytest.mark.parametrize("mode", ["nearest_neighbor", "linear"])
def test_a_wide_shifted_query_equals_its_times_one_by_one(mode):
    folder = synthetic.cached(synthetic.Sequence(4, 5000, shifted=True))
    opened, times = Interpolator.create(folder, interpolation_mode=mode), np.linspace(1, 3, 20)
    singly = np.concatenate([opened.interpolate([time]) for time in times])
    np.testing.assert_array_equal(opened.interpolate(times), singly)


@given(rng=seeds, count=st.integers(0, 8))
def test_intervals_may_overlap_or_be_unsorted_reversed_or_absent(rng, count):
    rows, times = rng.integers(0, 11, (count, 2)).astype(float), np.arange(21) / 2
    meta = {"start_time": 0, "end_time": 10, "labels": {"on": "on.npy"}}
    with device({"on": rows}, modality="time_interval", **meta) as folder:
        values = Interpolator.create(folder).interpolate(times)
    assert values.tolist() == [[any(a <= time < b for a, b in rows)] for time in times]


@given(
    rng=seeds,
    align=st.sampled_from([("center", 0.5), ("left", 0), ("right", 1)]),
    most=st.sampled_from([1, 4, 300]),
    queries=st.sampled_from([1, 3, 40]),
)
def test_spikes_are_counted_in_half_open_windows(rng, align, most, queries):
    trains = [np.sort(rng.integers(0, 41, rng.integers(most)) / 4) for _ in range(4)]
    times = rng.integers(0, 41, queries) / 4
    offsets = np.cumsum([0, *map(len, trains)]).tolist()
    meta = {"start_time": 0, "end_time": 10, "spike_indices": offsets}
    with device({"spikes": np.concatenate(trains)}, modality="spikes", **meta) as folder:
        opened = Interpolator.create(folder, interpolation_window=1, interpolation_align=align[0])
        values = opened.interpolate(times)
    lefts = times - align[1]
    assert values.tolist() == [[((s >= a) & (s < a + 1)).sum() for s in trains] for a in lefts]


@given(rng=seeds, cached=st.booleans(), ordered=st.booleans())
def test_the_screen_shows_the_last_frame_that_began(rng, cached, ordered):
    folder = synthetic.cached(synthetic.Screen(2, 10, 6, 3, invalid=True))
    files = [folder / f"data/{trial:05}.npy" for trial in range(8)]
    trials = [np.load(file) if file.exists() else np.full((6, 3), 128) for file in files]
    frames = np.concatenate([trial.reshape(-1, 6, 3) for trial in trials])
    onsets = np.load(folder / "timestamps.npy")
    times = np.concatenate([rng.uniform(0, 5, 30), onsets - rng.choice([0, 5e-5, 2e-4])])
    if ordered:
        times.sort()
    shown = [sum(onsets < t + 1e-4) - 1 for t in times if onsets[0] <= t <= onsets[-1]]
    values = Interpolator.create(folder, cache_data=cached).interpolate(times)
    np.testing.assert_array_equal(values, frames[shown].astype(np.float32), strict=True)


@given(
    rng=seeds,
    height=st.integers(1, 20),
    width=st.integers(1, 26),
    dtype=st.sampled_from(["uint8", "float32"]),
)
def test_resizing_gives_area_means(rng, height, width, dtype):
    frames = rng.uniform(200, 256, (2, 18, 24)).astype(dtype)
    for h, w in [(height, width), (math.gcd(height, 18), math.gcd(width, 24)), (1, 1)]:
        fine = frames.astype(float).repeat(h, axis=1).repeat(w, axis=2)
        expected = fine.reshape(2, h, 18, w, 24).mean(axis=(2, 4))
        np.testing.assert_allclose(resize(frames, h, w), expected, rtol=1e-5)


@pytest.mark.parametrize("cached", [False, True])
def test_encoded_trials_give_the_frames_of_a_plain_decoding(cached):
    folder = synthetic.cached(synthetic.Screen(1, 100, 36, 64, encoded=True))
    with av.open(str(folder / "data/00000.mp4")) as video:
        frames = [frame.to_ndarray(format="gray", threads=1) for frame in video.decode(video=0)]
    image = np.load(synthetic.cached(synthetic.Screen(1, 100, 36, 64)) / "data/00002.npy")
    frames = np.stack([*frames, np.full((36, 64), 128), image]).astype(np.float32)
    opened = Interpolator.create(folder, cache_data=cached)
    for shown in ([0, 1], [29], [30], [59, 31, 31], [98, 99, 100, 101]):
        np.testing.assert_array_equal(opened.interpolate(opened.timestamps[shown]), frames[shown])


READ_AGAIN_IN_A_FORK = """
import os, signal, sys
from reference.refanto import Interpolator

screen = Interpolator.create(sys.argv[1])
screen.interpolate(screen.timestamps[:2])
if not os.fork():
    signal.alarm(30)
    print(len(screen.interpolate(screen.timestamps[:2])), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_fork_can_decode_after_its_parent_has(python):
    folder = synthetic.cached(synthetic.Screen(1, 100, 36, 64, encoded=True))
    done = python("-c", READ_AGAIN_IN_A_FORK, folder, cwd=Path(reference.__file__).parents[1])
    assert done.stdout == "2\n", done.stderr


@pytest.mark.parametrize("name", ["screen", "responses", "treadmill", "intervals", "spikes"])
def test_no_valid_time_gives_no_rows_and_a_pickle_holds_no_data(name):
    folder = synthetic.cached(synthetic.Session(synthetic.SIZES["smoke"], complete=True)) / name
    pickled = pickle.dumps(Interpolator.create(folder))
    opened = pickle.loads(pickled)
    with warnings.catch_warnings(action="error"):
        assert opened.interpolate([-5, np.nan]).shape == (0, *opened.interpolate([2]).shape[1:])
    assert len(pickled) < 8000


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("responses", {"interpolation_mode": "cubic"}, "nearest_neighbor or linear"),
        ("screen", {"rescale_size": (2, 2)}, "needs rescale=True"),
        ("spikes", {"interpolation_align": "middle"}, "center, left or right"),
    ],
)
def test_a_wrong_option_names_the_remedy(name, options, message):
    folder = synthetic.cached(synthetic.Session(synthetic.SIZES["smoke"], complete=True)) / name
    with pytest.raises(ValueError, match=message):
        Interpolator.create(folder, **options)


def test_it_loads_under_another_name_with_only_numpy_and_yaml(tmp_path):
    (tmp_path / "oracle").symlink_to(Path(reference.__file__).with_name("refanto"))
    code = "import sys, oracle.experiment; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, text=True)
    assert not {"torch", "av", "scipy", "harness", "reference", "refanto"} & set(loaded.split())
