import pstats
import re
import shutil

import pytest

from loaderbench.gate import profiling

SCREEN = re.escape("Screen.time_interpolate('none', False)")


def test_two_commits_give_call_graphs_and_name_the_slower_function(
    home, clone, commit, inline, program
):
    program("dot")
    source = clone / "refanto/datasets.py"
    source.write_text(
        source.read_text()
        + "\n\ndef planted(self, index, get=ChunkDataset.__getitem__):\n"
        + "    for _ in range(20_000_000): pass\n    return get(self, index)\n"
        + "ChunkDataset.__getitem__ = planted\n"
    )
    commit(clone)
    inline("use", clone)
    case = "dataloaders.Item.time_item(False)"
    done = inline("profile", f"--bench={re.escape(case)}", "--commit=HEAD^", "--commit=HEAD")
    assert done.returncode == 0, done.stderr
    assert re.search(r"Changed most:\n +0 -> .* refanto/datasets.py:planted\n", done.stdout)
    assert len(re.findall(r"\d%  \S", done.stdout)) == 20
    out = home / "profiles"
    assert (out / "dataloaders.Item/False.png").read_bytes().startswith(b"\x89PNG")
    assert "planted" in (out / "dataloaders.Item/False.svg").read_text()
    links = re.findall(r'href="(.*?)"', (out / "index.html").read_text())
    assert len(links) == 6
    assert all((out / link).is_file() for link in links)

    (out / "private.txt").touch()
    assert profiling.copy(out, home / "copy", "experanto") == {}
    assert profiling.copy(out, home / "copy", "refanto") == {case: "dataloaders.Item/False.svg"}
    assert all((home / "copy" / link).is_file() for link in links)
    assert not (home / "copy/private.txt").exists()


def test_without_graphviz_the_rest_is_given_with_the_work_of_workers(home, inline, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "dot" else which(name))
    out = home / "profiles"
    out.mkdir()
    (out / "stale.svg").touch()
    (out / "mine.txt").touch()
    (out / "profiles.json").write_text('{"version": 1, "call_graphs": {}, "files": ["stale.svg"]}')
    cases = r"Steady.*'multi_epoch', 2|ControlOpen.*torchcodec"
    done = inline("profile", "--bench", cases)
    assert done.returncode == 0, done.stderr
    assert "apt install graphviz" in done.stderr
    assert "skipped: torchcodec" in done.stdout
    stats = pstats.Stats(str(out / "dataloaders.Steady/multi_epoch_2.pstats")).stats
    assert any(file == "refanto/interpolators.py" for file, _, _ in stats)  # only workers call it
    assert not list(out.rglob("*.svg"))
    assert (out / "mine.txt").exists()


def test_a_commit_that_cannot_be_imported_is_an_error_with_its_reason(home, inline):
    done = inline("profile", "--bench", SCREEN, "--commit", "HEAD~3")
    assert done.returncode == 2
    assert "no case could be profiled" in done.stderr
    assert "failed: ModuleNotFoundError" in done.stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--bench", "("], "not a regular expression"),
        (["--bench", "NoSuchCase"], "no case matches"),
        (["--bench", "Correctness"], "no timed case matches"),
        (["--commit", "nowhere"], "there is no commit"),
        (["--commit", "HEAD", "--commit", "main"], "two different commits"),
        (["--out", "."], "holds other files"),
    ],
)
def test_bad_input_is_refused(home, inline, arguments, message):
    (home / "mine.txt").touch()
    done = inline("profile", *arguments, cwd=home)
    assert done.returncode == 2
    assert message in done.stderr
