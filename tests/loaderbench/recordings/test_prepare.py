import json
import os
import re
import shutil
import tempfile
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from benchmarks.numpy_loading import ControlRead
from harness.library import REFERENCE
from harness.workloads import dataloaders, interpolators
from harness.workloads.sizing import batch_bytes
from loaderbench.batches import digest
from loaderbench.errors import Skip, UserError
from loaderbench.recordings.prepare import checked, prepared
from loaderbench.recordings.session import items, need, require_fit
from loaderbench.target import users_code
from loaderbench.training.sessions import LabLoader


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def first_item(path, config=None):
    with prepared([path], config) as lab:
        dataset = REFERENCE.dataset(lab.paths(lab.scratch)[0], lab.settings)
        return len(dataset), digest(dataset[0])


DAMAGE = {
    "responses/data.mem is cut short: it has 100 bytes": lambda s: os.truncate(
        s / "responses/data.mem", 100
    ),
    "00003.npy is cut short": lambda s: os.truncate(s / "screen/data/00003.npy", 1000),
    "00003.npy is missing": lambda s: (s / "screen/data/00003.npy").unlink(),
    "00004.yml starts at frame 302.*have 152": lambda s: (s / "screen/meta/00003.yml").unlink(),
    "timestamps.npy has 400 timestamps.*456 frames": lambda s: np.save(
        s / "screen/timestamps.npy", np.arange(400.0)
    ),
    "timestamps.npy is not one row of ascending": lambda s: np.save(
        s / "screen/timestamps.npy", -np.arange(456.0)
    ),
    "meta.yml: .* at 80 Hz do not match": lambda s: edit(s / "responses/meta.yml", "8.0", "80"),
    "samplng_rate. Did you mean sampling_rate": lambda s: edit(
        s / "treadmill/meta.yml", "sampling", "samplng"
    ),
    "eye_tracker/meta.yml: .* at 0.05 Hz do not match": lambda s: edit(
        s / "eye_tracker/meta.yml", "sampling_rate: 20.0", "sampling_rate: 0.05"
    ),
    "screen/meta.yml is missing": lambda s: (s / "screen/meta.yml").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_reported_with_the_file_and_the_cause(session, message):
    DAMAGE[message](session)
    _, config, notes = checked([session], None)
    assert re.search(message, " ".join(notes))
    assert "responses" in config["dataset"]["modality_config"]  # it is not left out unnoticed


def test_the_librarys_error_names_the_users_folder_and_comes_with_the_notes(session):
    (session / "screen/data/00003.npy").unlink()
    with pytest.raises(UserError) as caught, prepared([session]) as lab, users_code("it"):
        list(REFERENCE.dataset(lab.paths(lab.scratch)[0], lab.settings))
    assert str(caught.value).count(f"{session}/screen/data/00003.npy") == 2
    assert str(lab.scratch) not in str(caught.value)


def test_a_timestamp_that_closes_the_last_frame_is_no_fault(session):
    times = np.load(file := session / "screen/timestamps.npy")
    np.save(file, np.append(times, times[-1] + 0.03))
    assert checked([session], None)[2] == []


def test_a_device_that_our_configuration_leaves_out_is_named(session):
    edit(session / "treadmill/meta.yml", "sequence", "poses")
    [note] = checked([session], None)[2]
    assert re.match("These devices are not loaded.*: treadmill", note)


def fractional_frames(session):
    for file in session.glob("screen/meta/*.yml"):
        if "video" not in (text := file.read_text()):
            file.write_text(yaml.safe_dump(yaml.safe_load(text) | {"num_frames": 7.5}))


def extra_keys(session):
    file = session / "responses/meta.yml"
    file.write_text(file.read_text() + "label: x\nstart_times: [1]\n")


def late_end(session):
    file = session / "treadmill/meta.yml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"end_time": 9999}))


def end_in_samples(session):
    """With a folder of the exporter's own beside the devices."""
    file = session / "eye_tracker/meta.yml"
    meta = yaml.safe_load(file.read_text())
    del meta["phase_shift_per_signal"]
    file.write_text(yaml.safe_dump(meta | {"end_time": meta["n_timestamps"]}))
    (session / "task").mkdir()
    (session / "task/000.yml").write_text("tier: train\n")


@pytest.mark.parametrize("change", [fractional_frames, extra_keys, late_end, end_in_samples])
def test_what_the_library_loads_is_loaded(session, change):
    expected = first_item(session)[1]
    change(session)
    assert first_item(session)[1] == expected


def test_a_labs_own_interpolator_and_filter_reach_the_library_as_written(session, config_file):
    own = {"_target_": "mylab.Npz", "rescaled": "${seed}"}
    filters = {"nan_filters": {"__target__": "mylab.still", "vicinity": [1, 2]}}
    config = yaml.safe_load((file := config_file()).read_text()) | {"seed": 3}
    config["dataset"]["modality_config"]["treadmill"] |= {"interpolation": own, "filters": filters}
    file.write_text(yaml.safe_dump(config))
    shutil.rmtree(session / "treadmill")
    (session / "treadmill").mkdir()
    treadmill = checked([session], file)[1]["dataset"]["modality_config"]["treadmill"]
    assert (treadmill["interpolation"], treadmill["filters"]) == (own | {"rescaled": 3}, filters)


def test_sections_are_found_deeper_in_a_hydra_file_or_asked_for(session, config_file):
    config = yaml.safe_load((file := config_file(batch_size=3)).read_text())
    dataset = {"_target_": "experanto.datasets.ChunkDataset", **config["dataset"]}

    def read(names, **top):
        data = dict.fromkeys(names, dataset) | {"loader": config["dataloader"]}
        file.write_text(yaml.safe_dump({"data": data, **top}))
        return checked([session], file)

    _, found, notes = read(["train_dataset", "val_dataset"])
    assert found == config
    assert "data.train_dataset" in notes[0]
    with pytest.raises(UserError, match=r"data.a, data.b.*dataset: \$\{data.a\}"):
        read("ab")
    assert read("ab", dataset="${data.b}")[1] == config


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_workers", "num_worker", "dataloader.num_worker. Did you mean num_workers"),
        ("offset", "ofset", r"\.ofset. Did you mean offset"),
        ("tier", "teir", "valid_condition.teir. Did you mean tier"),
        ("treadmill", "tredmill", "no tredmill, .* Did you mean treadmill"),
        ("batch_size: 16", "batch_size: 1e4", "souris 1 is shorter than one batch.* takes 10000"),
        ("chunk_size: 16", "chunk_size: null", "chunk_size has no value for responses, and"),
        ("tier: train", "tier: test", "has 0 chunks.*tiers blank, train"),
        ("tier: train", "tier: Train", "No trial of .* has the tier Train.* are blank, train"),
        ("batch_size: 16", "batch_size: ${nowhere}", "batch_size is '..nowhere.'"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(session, config_file, old, new, message):
    edit(file := config_file(), old, new)
    try:
        said = " ".join(checked([session], file)[2])
    except UserError as error:
        said = str(error)
        assert "nowhere" in new
    assert re.search(message, said)


def test_untidy_files_give_the_same_data_and_stay_as_they_were(session, config_file, monkeypatch):
    expected = first_item(session, file := config_file())
    edit(file, "batch_size: 16", "batch_size: ${size}")
    file.write_text(file.read_text() + "size: 16\n")
    quoted = re.sub(r": ([\d.]+|true|false)$", r': "\1"', file.read_text(), flags=re.M)
    file.write_text(quoted.replace('"100.0"', "1e2"))
    for one in file, *session.rglob("*.yml"):
        one.write_text(f"\ufeff# déjà vu\n{one.read_text()}", newline="\r\n")
    for folder in session.parent, session, session / "screen/meta":
        for stray in ".DS_Store", "._00000.yml", "._screen":
            (folder / stray).write_bytes(b"\0\5\26\7")
    before = contents(session)
    monkeypatch.setenv("HOME", str(session.parents[1]))
    assert first_item(Path("~/mes séances/"), file) == expected
    assert checked([session], file)[2] == []
    assert contents(session) == before


@pytest.mark.parametrize(
    "key, written, note",
    [
        ("phase_shift_per_signal", '"false"', "phase_shift_per_signal is the text 'false', which"),
        ("phase_shift_per_signal", "no", None),
        ("sampling_rate", "1e2", "sampling_rate is the text '1e2', and no number. Write 100,"),
        ("sampling_rate", "100", None),
    ],
)
def test_a_value_that_the_library_misreads_is_named_by_file_and_key(session, key, written, note):
    file = session / "treadmill/meta.yml"
    file.write_text(re.sub(f"(?m)^{key}: .*", f"{key}: {written}", file.read_text()))
    notes = checked([session], None)[2]
    assert notes[0].startswith(f"{file}: {note}") if note else notes == []


def test_files_in_utf_16_are_named_once(session):
    for file in session.glob("screen/meta/*.yml"):
        file.write_text(file.read_text(), "utf-16")
    [note] = checked([session], None)[2]
    assert re.search(r"00000.yml: it is not UTF-8.* The same holds for \d+ more files", note)


def test_text_around_a_reference_and_other_sections_are_left_alone(session, config_file):
    added = (
        "  root: ${hydra:runtime.cwd}/data\n  copy: C:\\${size}\n  seed: ${.global_chunk_size}\n"
        "  interpolate_precision: ${oc.decode:${oc.env:NO_SUCH_NAME,'4'}}\n"
        "  name: run_${size}_${${which}}\n  later: ???\n"
    )
    edit(file := config_file(), "dataset:\n", f"dataset:\n{added}")
    file.write_text(
        file.read_text() + "size: 16\nwhich: size\nlog: {2024-01-01: a, null: b}\nrun: a ${b\n"
    )
    dataset = checked([session], file)[1]["dataset"]
    assert (dataset["root"], dataset["copy"]) == ("${hydra:runtime.cwd}/data", r"C:\${size}")
    assert (dataset["seed"], dataset["interpolate_precision"]) == (None, 4)
    assert (dataset["name"], dataset["later"]) == ("run_16_16", "???")


def test_accents_that_are_spelt_another_way_are_named(session, config_file):
    edit(file := config_file(), "treadmill", "vélo")
    (session / "treadmill").rename(session / unicodedata.normalize("NFD", "vélo"))
    assert "spells the accents another way" in checked([session], file)[2][0]
    with prepared([session]) as lab:
        assert (
            unicodedata.normalize("NFD", "vélo")
            in REFERENCE.dataset(lab.paths(lab.scratch)[0], lab.settings)[0]
        )


def index_of(session):
    trials = sorted(session.glob("screen/meta/*.yml"))
    metas = {file.stem: yaml.safe_load(file.read_text()) for file in trials}
    reordered = {name: dict(reversed(meta.items())) for name, meta in metas.items()}
    (session / "screen/combined_meta.json").write_text(json.dumps(reordered))
    return trials


def test_the_index_is_what_is_loaded_and_a_stale_one_is_noted(session):
    expected, trials = first_item(session), index_of(session)
    assert checked([session], None)[2] == []
    edit(trials[0], "train", "test")
    assert "differs from 00000.yml" in checked([session], None)[2][0]
    assert first_item(session) == expected
    for file in trials:
        file.unlink()
    assert first_item(session) == expected


def test_trials_with_six_digits_load_from_their_index(session):
    expected = first_item(session)
    for file in [*session.glob("screen/meta/0*.yml"), *session.glob("screen/data/0*")]:
        file.rename(file.with_name(f"0{file.name}"))
    assert "has not five digits" in checked([session], None)[2][0]
    index_of(session)
    assert checked([session], None)[2] == []
    assert first_item(session) == expected


def test_the_count_of_chunks_and_the_size_of_a_batch_are_the_librarys(session, config_file):
    from loaderbench.batches import size_of

    edit(file := config_file(num_workers=0), "include_blanks: true", "include_blanks: false")
    with prepared([session], file) as lab:
        own = LabLoader(lab, REFERENCE)
        [loader] = own.build(own.present).loaders.values()
        assert items(lab.surveyed[0], lab.settings) == pytest.approx(len(loader.dataset), abs=3)
        nbytes = size_of(next(iter(loader)), 16)[1]
        assert batch_bytes(lab.surveyed[0].devices, lab.settings) == pytest.approx(nbytes, rel=0.01)


def test_a_session_that_filters_leave_too_short_is_refused_on_opening(session, config_file):
    filters = (
        "    eye_tracker:\n      filters: {nan_filter: {__target__: nan_filter, vicinity: 9}}\n"
    )
    edit(file := config_file(), "    eye_tracker:\n", filters)
    with prepared([session], file) as lab, pytest.raises(UserError, match="shorter than one batch"):
        LabLoader(lab, REFERENCE).unstarted()


def test_thirty_real_sessions_prefetch_17_gb_and_are_refused_where_that_is_too_much(session):
    [one], config, _ = checked([session], None)
    one.devices["screen"] = replace(one.devices["screen"], shape=(144, 256))
    assert need([one] * 30, config).shm == pytest.approx(17e9, rel=0.02)
    with pytest.raises(UserError, match=r"30 sessions.* 142 MB.*\d GB of memory.*limit is 8.0 GB"):
        require_fit([one] * 30, config, 8e9)


def test_workloads_run_on_the_sessions_and_asv_never_sees_them(session, home, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    file = session / "responses/data.mem"
    np.full(file.stat().st_size // 4, 7, np.float32).tofile(file)
    shutil.rmtree(session / "treadmill")
    environment = dict(os.environ)
    with prepared([session]) as lab:
        assert (interpolators.phase_shifted("nearest", "memmap", lab).output() == 7).all()
        assert "treadmill" not in dataloaders.steady("multisession", 0, data=lab).output()
        assert dict(os.environ) == environment
        assert (interpolators.phase_shifted("nearest", "memmap").output() != 7).all()
        with pytest.raises(Skip, match="no spikes device"):
            interpolators.spikes(lab)
        with pytest.raises(Skip, match="cannot use yours"):
            ControlRead.build(["npy", "whole", "warm"], lab)
