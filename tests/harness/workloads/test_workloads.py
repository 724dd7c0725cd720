import tempfile

import numpy as np
import pytest

from harness import synthetic
from harness.workloads import (
    against_reference,
    checks,
    dataloaders,
    decoding,
    interpolators,
    numpy_loading,
)
from harness.workloads.data import SYNTHETIC, Varied, scratch_view
from harness.workloads.operation import over
from loaderbench.errors import Skip
from loaderbench.operation import Operation
from loaderbench.output.outputs import Output


@pytest.fixture(autouse=True)
def smoke(home, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(home))


@pytest.mark.parametrize("source", ["h264_pyav", "h264_opencv", "png_opencv"])
@pytest.mark.parametrize("keyframe_distance", [5, 300])
def test_every_reader_gives_the_frames_that_were_asked_for(source, keyframe_distance):
    expected = decoding.chunk("npy").output().astype(int)
    frames = decoding.chunk(source, keyframe_distance).output()
    error = np.abs(frames - expected).mean()
    assert error < 3
    assert error < np.abs(frames[1:] - expected[:-1]).mean()


@pytest.mark.parametrize("rows", ["whole", "chunk", "scattered"])
def test_every_numpy_format_gives_the_same_rows_and_maps_are_really_read(rows):
    expected = numpy_loading.read("npy", rows, "warm").output()
    for storage in ("npy_mmap", "raw_memmap", "npz", "npz_compressed"):
        loaded = numpy_loading.read(storage, rows, "warm").output()
        np.testing.assert_array_equal(loaded, expected)
        while isinstance(loaded.base, np.ndarray):
            loaded = loaded.base
        assert getattr(loaded, "_mmap", None) is None


def test_a_cold_read_is_skipped_where_the_cache_cannot_be_emptied(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        monkeypatch.setenv("LOADERBENCH_CACHE", in_memory)
        with pytest.raises(Skip, match="page cache cannot be emptied"):
            numpy_loading.read("npy", "whole", "cold")


def test_a_case_that_does_not_fit_is_skipped_with_the_numbers(monkeypatch):
    with pytest.raises(Skip, match=r"[\d,.]+ GB of memory"):
        dataloaders.batch_size(10**9)
    monkeypatch.setattr("loaderbench.memory.available_shm", lambda: 10**6)
    with pytest.raises(Skip, match="MB of /dev/shm, and 1 MB are free"):
        dataloaders.steady("multisession", workers=2)


def test_successive_calls_ask_different_queries():
    operation = interpolators.sequence("nearest", "memmap")
    assert len({operation.call().tobytes() for _ in range(8)}) > 4
    np.testing.assert_array_equal(operation.output(), operation.output())


def test_a_recording_in_fortran_order_is_stored_so_and_gives_the_same_values():
    folder, _ = Varied(fortran=True).device("phase_shifted", memmap=False)
    assert np.isfortran(np.load(folder / "data.npy"))
    expected = interpolators.phase_shifted("nearest", "npy").output()
    np.testing.assert_array_equal(
        interpolators.fortran_order("phase_shifted", "nearest").output(), expected
    )


def test_each_query_of_image_trials_meets_images_and_blanks_and_no_video():
    operation = interpolators.image_trials(False)
    for times in SYNTHETIC.queries():
        frames = np.unique(operation.answer(times), axis=0)
        assert sorted(frames.std(axis=(1, 2)) > 0) in ([0, 1, 1], [0, 1, 1, 1])


def test_a_result_that_cannot_be_written_to_is_another_output():
    def outputs(result):
        found = checks.of_queries(over([1, 2], lambda _: {"screen": result}))
        return [Output.of(check()).digest for check in found.values()]

    assert outputs(np.zeros(3)) != outputs(np.broadcast_to(0.0, 3))


def test_prefetched_batches_are_used_up_before_the_timing():
    assert dataloaders._steady(lambda: range(100), depth=8, burst=4).call() == 8


def test_preparation_comes_before_every_call():
    events = []
    Operation(lambda: events.append("call"), prepare=lambda: events.append("prepare")).time(2)
    assert events == ["prepare", "call"] * 2


def test_what_a_library_writes_stays_out_of_the_recording():
    [session] = synthetic.sessions(1)
    (scratch_view(session) / "screen/combined_meta.json").write_text("{}")
    assert not (session / "screen/combined_meta.json").exists()


def test_the_error_ignores_rounding_and_refuses_another_shape():
    right = np.array([[1.0, np.nan], [2.0, 3.0]])
    assert against_reference.difference(right[:, None] + 1e-6, right) == 0
    assert against_reference.difference({"a": right + 0.5}, {"a": right}) == 0.5
    for wrong in (right[:1], np.nan_to_num(right)):
        with pytest.raises(ValueError):
            against_reference.difference(wrong, right)
