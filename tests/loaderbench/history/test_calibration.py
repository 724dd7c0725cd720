from dataclasses import replace
from pathlib import Path

import pytest

from loaderbench.errors import UserError
from loaderbench.history import calibration

ABOUT = "refanto 0", "smoke", "6 s a case", "2 cores"


def saved(slowed, *cases, about=ABOUT):
    findings = [calibration.Trial("a", *case) for case in cases]
    return calibration.CalibrationRun(*about, "compare", "idle", slowed, 0.995, 12, findings)


def test_the_table_counts_errors_finds_and_intervals():
    table = calibration.table(
        [
            saved(False, ("faster", 0.9, 0.99, 1, False), ("same", 0.99, 1.01, 1, False)),
            saved(
                True, ("slower", 1.02, 1.08, 1.05, False), ("inconclusive", None, None, 1.1, True)
            ),
        ]
    )
    assert "slower or faster, cases | 1 of 2 (1.3 to 98.7 %)" in table
    assert "5 % slowdown found, in one process | 1 of 1" in table
    assert "10 % slowdown found, with workers | 0 of 1" in table
    assert "hold the true ratio | 2 of 3" in table


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("my notes\n", "not a calibration"),
        ('{"version": 2}\n', "newer loaderbench"),
        (
            replace(saved(False, ("same", 1, 1, 1, False)), size="large").line().decode(),
            "a new file",
        ),
    ],
)
def test_another_file_is_refused_and_kept(tmp_path, content, words):
    file = tmp_path / "runs.jsonl"
    file.write_text(content)
    with pytest.raises(UserError, match=words):
        calibration.resume(file, ABOUT)
    assert file.read_text() == content


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_a_calibration_resumes_with_the_kind_of_run_that_it_lacks(home, loaderbench):
    from loaderbench.project.library import ChosenLibrary

    file = home / "runs.jsonl"
    first = saved(False, ("same", 0.99, 1.01, 1, False), about=calibration.setting(ChosenLibrary()))
    file.write_bytes(first.line())
    done = loaderbench("calibrate", "--minutes", 0, "-b", "TimeInterval.*True", "--save", file)
    assert done.returncode == 0, done.stderr
    kept, added = calibration.read(file)
    assert kept == first
    assert added.slowed
    assert added.cases[0].truth == 1.05
    assert str(Path.home()) not in file.read_text()
    assert str(home) not in file.read_text()
    assert loaderbench("calibrate", "--show", file).stdout == done.stdout
