"""Real processes on a clone of the example history. Planted slowdowns are far above any noise."""

import json
import subprocess

import pytest

from loaderbench.errors import UserError
from loaderbench.gate.answer.render import markdown
from loaderbench.gate.answer.states import conclude
from loaderbench.gate.instruments import timing
from loaderbench.gate.instruments.counts import CountsInstrument
from loaderbench.gate.instruments.output import OutputInstrument
from loaderbench.gate.verdicts import Comparison, Verdict
from loaderbench.gate.worker.messages import Task
from loaderbench.project.library import choose

INTERVAL = "interpolators.TimeInterval.time_interpolate(True)"
WORKERS = "dataloaders.Steady.time_batch('multi_epoch', 2)"
PLANT = """
import os, psutil, signal, time
def _wrap(inner):
    def planted(*args, **kwargs):
        out = inner(*args, **kwargs)
        {}
        return out
    return planted
{owner}.interpolate = _wrap({owner}.interpolate)
"""


def plant(clone, line, owner="TimeIntervalInterpolator"):
    with (clone / "refanto/interpolators.py").open("a") as file:
        file.write(PLANT.format(line, owner=owner))


@pytest.mark.slow
def test_an_uncommitted_slowdown_is_found_and_placed(chosen_clone, inline):
    plant(chosen_clone, "time.sleep(0.01)")
    before = {path: path.stat().st_mtime_ns for path in chosen_clone.rglob("*")}
    done = inline("compare", "HEAD", "-b", "TimeInterval.*True", "--json")
    [case] = json.loads(done.stdout)["cases"]
    assert (done.returncode, case["name"], case["verdict"]) == (1, INTERVAL, "slower")
    assert 1 < case["low"] < case["ratio"] < case["high"]
    assert not case["output_changed"]
    assert "sleep" in case["functions"][0]["function"]
    assert min(case["memory"]) > 1e6
    assert {path: path.stat().st_mtime_ns for path in chosen_clone.rglob("*")} == before


@pytest.mark.slow
def test_a_slowdown_in_workers_is_put_to_its_stage(gate, clone, first_proof, only):
    only(OutputInstrument)
    plant(clone, "time.sleep(0.03)", owner="ScreenInterpolator")
    [case] = gate.compare("HEAD", None, [WORKERS], budget=120).cases
    assert (case.verdict, case.parallel, case.output_changed) == ("slower", True, False)
    assert case.stage.function == "read"
    assert "sleep" in case.functions[0].function


@pytest.mark.slow
def test_a_known_slowdown_is_added_to_head(gate):
    options = {"final": False, "everything": True, "added": (9, 0)}
    [case] = gate.compare("HEAD", "HEAD", [INTERVAL], **options).cases
    assert case.verdict == "slower"
    assert 5 < case.ratio < 20


def test_workers_never_run_in_the_other_sides_turn(gate, clone, tmp_path):
    log = tmp_path / "log"
    family = "psutil.Process().parent().parent().children(recursive=True)"
    stopped = f"sum(process.status() == 'stopped' for process in {family})"
    plant(clone, f"print({stopped}, file=open({str(log)!r}, 'a'))", owner="ScreenInterpolator")
    gate.cases([])
    with gate.sides(None, None) as sides:
        tasks = [Task(gate.suite, side, gate.listed[WORKERS]) for side in sides]
        assert gate.worker.call(timing.block, tasks, None).parallel
    assert "3" in log.read_text().split()  # the other side and its two workers


def test_changed_output_is_bad_news_unless_allowed(gate, clone, only, made_up_times):
    only(OutputInstrument)
    made_up_times(lambda _: 1)
    plant(clone, "out = ~out")
    result = gate.compare("HEAD", None, [INTERVAL], threshold=100)
    assert (result.cases[0].verdict, result.cases[0].output_changed) == ("same", True)
    assert result.exit_code() == 1
    assert conclude(result.cases, (), ["output"], result.threshold).decision == "safe"
    assert "wrong output" in markdown(result)


@pytest.mark.parametrize(
    ("line", "words", "undone"),
    [
        ("raise ValueError('planted')", "ValueError: planted", "fixed"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "crashed", "skipped"),  # as for want of memory
        ("os._exit(3)", "status 3", "fixed"),
    ],
)
def test_failed_fixed_and_failed_before(gate, clone, commit, line, words, undone, only):
    only(OutputInstrument, CountsInstrument)
    plant(clone, line)
    commit(clone)
    plant(clone, "pass")
    pairs = ("HEAD~", "HEAD"), ("HEAD", "HEAD~"), ("HEAD", None)
    results = [gate.compare(*pair, [INTERVAL]) for pair in pairs]
    assert [result.cases[0].verdict for result in results] == ["failed", undone, "failed"]
    assert [result.exit_code() for result in results] == [1, 0 if undone == "fixed" else 2, 2]
    assert all(words in result.cases[0].reason for result in results)


def test_a_missing_feature_is_skipped(gate, clone, only):
    only(OutputInstrument)
    with (clone / "refanto/interpolators.py").open("a") as file:
        file.write("del TimeIntervalInterpolator")
    [case] = gate.compare("HEAD", None, [INTERVAL]).cases
    assert case.verdict == "skipped"
    assert "on head: this commit has no" in case.reason


def test_a_case_that_never_got_a_turn_at_the_clock_is_unchecked(gate, clone):
    plant(clone, "pass")
    result = gate.compare("HEAD", None, [INTERVAL], budget=1e-6)
    [case] = result.cases
    assert (result.exit_code(), case.verdict, case.checked) == (0, "inconclusive", True)
    assert "never got a turn" in case.reason
    assert "--budget" in case.reason
    assert (result.decision, case.state) == ("not verified", "unchecked")
    assert "slower" not in markdown(result)


def test_listing_the_cases_installs_nothing(home, loaderbench, tmp_path):
    done = loaderbench("compare", "--list", env={"LOADERBENCH_CACHE": str(tmp_path / "cache")})
    assert INTERVAL in done.stdout.splitlines()
    assert not (tmp_path / "cache/packages").exists()


def test_controls_are_left_out_unless_asked_for(opened):
    assert set(opened.cases(["decoding"])) < set(opened.cases(["decoding"], controls=True))
    for pattern, words in ("ControlRead", "--controls"), ("nothing", "interpolators.Screen"):
        with pytest.raises(UserError, match=words):
            opened.cases([pattern])


def test_the_clock_alone_times_a_case_that_the_change_does_not_reach(gate, made_up_times):
    made_up_times(lambda task: 3 if task.side.folder == head.folder else 2)
    with gate.sides("HEAD", None) as (_, head):
        result = gate.compare("HEAD", None, [INTERVAL], 10, examining=False, final=False)
    [case] = result.cases
    assert (case.verdict, case.checked) == ("slower", False)
    assert case.ratio == pytest.approx(1.5)
    assert [*result.spent] == ["timing", "confirming"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["compare", "nowhere"], "no commit 'nowhere'"),
        (["compare", "HEAD", "-b", "("], "not a regular expression"),
        (["compare", "HEAD", "--budget", "0"], "above 0"),
        (["compare", "HEAD", "--threshold", "nan"], "above 0"),
        (["compare", "HEAD", "--threshold", "0.5"], "could mean 0.5% or 50%"),
        (["compare", "HEAD", "--threshold", "1"], "could mean 1% or 100%"),
        (["compare", "HEAD", "--threshold", "1.1"], "could mean 1.1% or 10%"),
        (["compare", "HEAD", "-b", "Nothing"], "no case matches"),
        (["compare", "HEAD~...HEAD", "HEAD"], "names both revisions"),
        (["compare", "HEAD", "--all", "--no-timing"], "Leave it or --no-timing out"),
        (["compare"], "name the revision"),
        (["bisect", "HEAD", "HEAD~", "-b", "Item"], "not an ancestor"),
    ],
)
def test_bad_input_is_refused(home, inline, arguments, words):
    done = inline(*arguments)
    assert done.returncode == 2
    assert words in done.stderr


def test_the_librarys_words_stay_text_in_markdown():
    case = Verdict("a|b", "failed", reason="`@someone`\n# <b>")
    text = markdown(Comparison("0" * 40, None, 0.02, 0.995, 1, (case,)))
    assert "| `a\\|b` | unchecked |" in text
    assert "- `` failed: `@someone` # <b> ``" in text


def test_the_working_tree_is_exported_as_git_would_add_it(clone):
    for name in "refanto/new.py", "refanto/__pycache__/old.pyc":
        (clone / name).parent.mkdir(exist_ok=True)
        (clone / name).write_text("")
    (clone / "recording.npy").write_bytes(bytes(2**21))
    (clone / "README.md").unlink()
    with choose(clone).side(None) as tree, choose(clone).side("HEAD") as head:
        new, old = (
            {str(p.relative_to(top)) for p in top.rglob("*")} for top in (tree.folder, head.folder)
        )
    assert (new - old, old - new) == ({"refanto/new.py"}, {"README.md"})
    assert not tree.folder.exists()


def test_a_commit_is_exported_though_the_clone_lacks_a_file_beside_the_package(clone, commit):
    (clone / "data.bin").write_text("absent")
    commit(clone)
    key = subprocess.check_output(["git", "-C", clone, "rev-parse", "HEAD:data.bin"], text=True)
    (clone / ".git/objects" / key[:2] / key[2:].strip()).unlink()
    with choose(clone).side("HEAD") as head:
        assert (head.folder / "refanto/utils.py").read_bytes() == (
            clone / "refanto/utils.py"
        ).read_bytes()
