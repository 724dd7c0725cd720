"""`run` on a job of several processes, on one that is killed, and `report` on its files."""

import json
import signal

import pytest

from tests.support.launching import COMMAND, on_two_ranks

DDP = """
import os, sys, time, torch

class Items:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.06 * torch.distributed.get_rank())  # <b>planted</b></script>
        return torch.ones(4)

def train(rank):
    global model  # torch may deadlock if freeing the model frees the process group
    address = f"file://{os.getcwd()}/group"
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for batch in torch.utils.data.DataLoader(Items()):
        model(batch).sum().backward()
    torch.distributed.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.start_processes(train, (), 2, start_method="fork")
"""


CONTRASTS = """() => [...document.querySelectorAll(".flame .slice")].map(box => {
    const [fill, ink] = ["path", "text"].map(part => getComputedStyle(box.querySelector(part)));
    const light = style => style.fill.match(/\\d+/g).slice(0, 3).reduce(
        (sum, value, index) => sum + [0.2126, 0.7152, 0.0722][index] * (value / 255) ** 2.2, 0.05);
    return fill.opacity * Math.max(light(fill) / light(ink), light(ink) / light(fill));
})"""
HEIGHT_OF = "selector => document.querySelector(selector).getBoundingClientRect().height"


def words(text):
    return " ".join(text.split())


@pytest.fixture(scope="module")
def job(loaderbench, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "train.py").write_text(DDP)
    done = loaderbench(
        "run", "--save", "run.json", "--html", "run.html", "train.py", cwd=folder, torch=True
    )
    assert done.returncode == 0
    assert (folder / "run.html").exists(), done.stderr
    return folder, done.stderr.strip()


def test_the_straggler_is_named_with_its_cause_and_line(job):
    _, report = job
    assert report.startswith("Rank 1 holds up the job")
    assert "waiting for data" in words(report.partition("\n\n")[0])
    assert "planted" in report.split("\n\n")[1]
    assert "keeps up" not in report


def test_saved_files_combine_into_the_same_report(loaderbench, job):
    folder, report = job
    both = loaderbench("report", "run-1.json", "run.json", "./run.json", cwd=folder)
    assert both.stdout.strip() == report
    alone = json.loads((folder / "run.json").read_text())["verdict"]
    assert alone.startswith("This is 1 of the job's 2 ranks")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda text: text, "both hold rank 0"),
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[" * 100_000 + "]" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"mean": ', '"mean": NaN, "old": '), "NaN"),
        (lambda text: "[1]", "Name a file that `run --save` wrote"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "a later release"),
    ],
)
def test_report_refuses_what_is_not_the_jobs(loaderbench, job, tmp_path, change, message):
    (tmp_path / "other.json").write_text(change((job[0] / "run.json").read_text()))
    done = loaderbench("report", job[0] / "run.json", tmp_path / "other.json")
    assert done.returncode == 2
    assert message in done.stderr


def test_the_page_works_without_a_network(job, visit):
    page = visit(job[0], "run.html", 375)
    assert page.inner_text("#verdict").startswith("Rank 1 holds up the job")
    assert "<b>planted</b></script>" in page.inner_text("#verdict pre")
    assert page.locator("#ranks h3").all_inner_texts() == ["Rank 0", "Rank 1"]
    page.wait_for_selector(".flame .slice")
    assert page.locator("#stall .scatterlayer .trace").count() == 2
    assert "Items.__getitem__" in page.locator(".flame").text_content()
    assert min(page.evaluate(CONTRASTS)) >= 4.5  # as WCAG asks of small text
    assert page.locator(".stages td").count() > 8
    for width in 375, 1200:
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(HEIGHT_OF, ".flame .iciclelayer") > 200
        assert page.evaluate(HEIGHT_OF, "#stall .scatterlayer") > 50
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_ranks_that_a_launcher_starts_give_one_report_and_leave_nothing(python, tmp_path):
    (tmp_path / "train.py").write_text(DDP)
    (tmp_path / "tmp").mkdir()
    arguments = on_two_ranks(COMMAND, "run", "--batches", 20, "train.py")
    done = python(*arguments, cwd=tmp_path, env={"TMPDIR": tmp_path / "tmp"}, torch=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Rank 1 holds up the job") == 1, done.stderr
    assert not list((tmp_path / "tmp").glob("loaderbench*"))


ENDLESS = """
import multiprocessing, os, signal, sys, time, torch
from concurrent.futures import ProcessPoolExecutor
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
child = multiprocessing.Process(target=time.sleep, args=(60,))
child.start(), child.terminate(), child.join()
assert child.exitcode == -signal.SIGTERM

def decode():
    time.sleep(0.04)  # planted
    return 1.0

def get_batch():
    return torch.tensor(pool.submit(decode).result())

weight, kept = torch.ones((), requires_grad=True), []
with ProcessPoolExecutor(1) as pool:
    for step in range(int(sys.argv[1])):
        (weight * get_batch()).backward()
        kept.append(b"x" * 3_000_000)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_sigterm_acts_after_the_report(loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    done = loaderbench("run", "--save", "run.json", "train.py", 8, cwd=tmp_path, torch=True)
    assert done.returncode == -signal.SIGTERM
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["loop"]["saw_step"]
    assert "The loop: " in done.stderr


@pytest.mark.slow  # memory must be seen to grow for seconds, and another process to be waited for
def test_the_report_follows_a_helper_process_and_the_growth_of_memory(loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(ENDLESS)
    done = loaderbench("run", "--save", "run.json", "train.py", 160, cwd=tmp_path, torch=True)
    assert done.returncode == -signal.SIGTERM
    assert done.stderr.strip().startswith("The loop waits for data")
    assert "planted" in done.stderr.strip().split("\n\n")[1]
    assert "The memory of the training process grows" in done.stderr
    assert "run out in" in words(done.stderr)
    assert json.loads((tmp_path / "run.json").read_text())["stall"] > 0.5


KILLED = """
import os, signal, sys, torch

class Terminal:
    reports = 0

    def write(self, text):
        self.reports += "loaderbench, so far:\\n" in text
        if self.reports == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    def flush(self):
        pass

sys.__stderr__ = Terminal()
for _ in torch.utils.data.DataLoader(range(10**9)):
    pass
"""


def test_every_leaves_a_file_after_sigkill(loaderbench, tmp_path):
    (tmp_path / "train.py").write_text(KILLED)
    options = "--every", 0.1, "--save", "run.json"
    done = loaderbench("run", *options, "train.py", cwd=tmp_path, torch=True, timeout=120)
    assert done.returncode == -signal.SIGKILL
    assert "Loader 1" in loaderbench("report", "run.json", cwd=tmp_path).stdout
