import pytest
from hypothesis import given
from hypothesis import strategies as st

from loaderbench.errors import UserError
from loaderbench.git import git
from loaderbench.history import entries
from loaderbench.history.commits import commits_of
from loaderbench.history.store import Store
from loaderbench.project.library import ChosenLibrary


def test_commits_keep_their_pull_request_and_no_words(clone, commit, tmp_path):
    (clone / "refanto/NOTES.md").write_text("words")
    docs = commit(clone, "Secret subject (#152) (#155)")
    (clone / "configs").mkdir()
    (clone / "configs/default.yaml").write_text("a: 1")
    config = commit(clone, "Merge pull request #7 from someone/branch")
    Store(tmp_path).write(entries.Commit, commits_of(ChosenLibrary(clone)))
    last = [
        (c.hash, c.pull_request, c.passed_over) for c in Store(tmp_path).read(entries.Commit)[-2:]
    ]
    assert last == [(docs, 155, True), (config, 7, False)]
    text = (tmp_path / "commits.jsonl").read_text()
    assert "Secret" not in text
    assert "someone" not in text


def test_a_shallow_clone_keeps_the_commits_recorded_before_it(clone, tmp_path):
    whole = commits_of(ChosenLibrary(clone))
    git(tmp_path, "clone", "--quiet", "--depth=2", clone.as_uri(), "shallow")
    assert commits_of(ChosenLibrary(tmp_path / "shallow"), whole) == whole


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "alarms.jsonl").write_text('{"version": 99}\n')
    with pytest.raises(UserError, match="newer loaderbench"):
        Store(tmp_path).read(entries.ReportedFinding)


def test_a_note_outlives_a_cut_line(tmp_path):
    note = entries.Note("a.B()", "failed", "why")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/abababab.jsonl").write_bytes(note.line() + note.line()[:20])
    assert Store(tmp_path).notes("ab" * 20) == {"a.B()": note}


@given(st.data(), st.integers(1, 12))
def test_a_clone_of_any_age_and_depth_takes_nothing_from_the_recorded_commits(data, count):
    whole = [entries.Commit(str(number), number, None, False) for number in range(count)]
    recorded = whole[: data.draw(st.integers(0, count))]
    last = data.draw(st.integers(1, count))
    first = data.draw(st.integers(0, last - 1))
    line = entries.joined(recorded, whole[first:last], str(first - 1) if first else "")
    assert line == [commit for commit in whole if commit in recorded + whole[first:last]]
