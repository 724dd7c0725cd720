import pytest

from harness.errors import UserError
from harness.history import record
from harness.history.git import git


def test_commits_keep_their_pull_request_and_no_words(clone, commit, tmp_path):
    (clone / "refanto/NOTES.md").write_text("words")
    docs = commit(clone, "Secret subject (#152) (#155)")
    (clone / "configs").mkdir()
    (clone / "configs/default.yaml").write_text("a: 1")
    config = commit(clone, "Merge pull request #7 from someone/branch")
    record.save_commits(tmp_path, clone)
    last = [
        (c.hash, c.pull_request, c.passed_over) for c in record.read(tmp_path, record.Commit)[-2:]
    ]
    assert last == [(docs, 155, True), (config, 7, False)]
    text = (tmp_path / "commits.jsonl").read_text()
    assert "Secret" not in text and "someone" not in text


def test_a_shallow_clone_keeps_the_commits_recorded_before_it(clone, tmp_path):
    whole = record.save_commits(tmp_path, clone)
    git(tmp_path, "clone", "--quiet", "--depth=2", clone.as_uri(), "shallow")
    assert record.save_commits(tmp_path, tmp_path / "shallow") == whole


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "alarms.jsonl").write_text('{"version": 99}\n')
    with pytest.raises(UserError, match="newer loaderbench"):
        record.read(tmp_path, record.Alarm)
