"""Having asv publish a results folder, with our pages among its own."""

import shutil
from pathlib import Path
from typing import Any

import asv
from asv import util
from asv.commands.publish import Publish
from asv.config import Config
from asv.console import log
from asv.publishing import OutputPublisher
from asv.repo import Repo
from filelock import FileLock

from harness.errors import UserError
from harness.folders import build_in, cache_root
from harness.history import git, record
from harness.history.choice import Choice
from harness.history.dashboard import export, offline, overview, series
from harness.history.packages import digest
from harness.history.settings import asv_settings

SITE = {
    *(file.name for file in Path(asv.__file__).with_name("www").iterdir()),
    *("graphs", "index.json", "info.json", "regressions.json", "regressions.xml"),
    *("vendor", "overview.html", "results.csv", "profiles", "nightly.md", "nightly.json"),
}
# The site's bare address opens the overview. index.html and asv's own links stay asv's.
LANDING = """<head>
    <script>
      if (location.pathname.endsWith("/") && !location.hash) location.replace("overview.html");
    </script>"""
GRID_TAB = '<li id="nav-li-" '
OFF_BRANCH = (
    "no readable result is of a commit on this branch. Check out the branch that was measured, "
    "or choose its clone with: loaderbench use PATH"
)


def publish(choice: Choice | None, results: Path, html: Path) -> None:
    """Replace the site in `html`, once the new one is whole. With no choice, no clone is read."""
    html = html.resolve()
    present = {entry.name for entry in html.iterdir()} if html.exists() else set()
    if present and not ("asv.js" in present and present <= SITE):
        raise UserError(
            f"{html} holds {min(present - SITE or present)!r}, which is no part of a dashboard, "
            "and publishing would delete it. Name a new or empty folder with --html."
        )
    if not (results / "benchmarks.json").exists() or not any(results.glob("*/*-*.json")):
        raise UserError(
            f"there are no results in {results}. Measure some with `asv run` or `loaderbench "
            "nightly`, or show the recorded ones with: loaderbench publish --recorded"
        )
    if choice:
        _record_commits(choice, results)
    if not record.read(results, record.Commit):
        raise UserError(
            f"{results} has no list of commits. Run `loaderbench publish` once with the clone."
        )
    settings = asv_settings()

    def build(folder: Path) -> None:
        ours = {"dvcs": Recorded.dvcs, "repo": (choice, results), "results_dir": str(results)}
        try:
            Publish.run(Config.from_json(settings | ours | {"html_dir": str(folder)}), pull=False)
        except util.UserError as error:
            raise UserError(f"{error}\nRestore or remove that file, and publish again.") from None
        if html.exists():
            html.rename(old)

    partial, old = (html.with_name(f".{html.name}.{state}") for state in ("partial", "old"))
    html.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_root() / f"publish-{digest(html)}.lock"):
        for leftover in partial, old:
            shutil.rmtree(leftover, ignore_errors=True)
        build_in(partial, html, build)
        shutil.rmtree(old, ignore_errors=True)


def _record_commits(choice: Choice, results: Path) -> None:
    """Keep the list of commits up to date, unless the clone has nothing to do with the results."""
    stored = {commit.hash[:8] for commit in record.read(results, record.Commit)}
    known = stored | {file.name[:8] for file in results.glob("*/*-*.json")}
    related = any(commit.hash[:8] in known for commit in record.commits_of(choice.clone))
    if not related and git.git(choice.clone, "rev-parse", "--is-shallow-repository") != "true":
        raise UserError(OFF_BRANCH)
    record.save_commits(results, choice.clone)


class Recorded(Repo):
    """As much of a repository as publishing needs, from the list of commits in the results.

    Unlike git it knows the commits that a shallow clone lacks, and needs no process for a range.
    """

    dvcs = "loaderbench-recorded"

    def __init__(self, source: tuple[Choice | None, Path], _mirror: str) -> None:
        self.choice, results = source
        self._default_branch = git.branch(self.choice.clone) if self.choice else "recorded"
        self._hashes = [commit.hash for commit in record.read(results, record.Commit)]
        self._places = {commit: place for place, commit in enumerate(self._hashes)}

    def get_tags(self) -> dict[str, str]:
        return {}

    def get_revisions(self, commits: set[str]) -> dict[str, int]:
        if not (known := commits & self._places.keys()):
            raise UserError(OFF_BRANCH)
        return {commit: self._places[commit] for commit in known}

    def get_branch_commits(self, _branch: str | None) -> dict[str, int]:
        return self._places  # asv only asks whether a commit is in it

    def get_range_spec(self, first: str, last: str) -> slice:
        return slice(self._places[first] + 1, self._places[last] + 1)

    def get_hashes_from_range(self, range_spec: slice) -> list[str]:
        return self._hashes[range_spec][::-1]


class Overview(OutputPublisher):
    """asv calls this on every publish, ours and plain `asv publish` alike."""

    name = "overview"
    button_label = description = ""
    order = 0

    @classmethod
    def publish(cls, conf: Config, repo: Any, benchmarks: Any, _: Any, revisions: Any) -> None:
        results, site = Path(conf.results_dir), Path(conf.html_dir)
        try:
            if repo.choice:
                _record_commits(repo.choice, results)
            history = series.load(repo.choice, results, benchmarks, revisions)
        except (UserError, OSError) as error:
            raise util.UserError(str(error)) from None
        conf.project, conf.show_commit_url = history.title, history.commit_url
        conf.project_url = conf.show_commit_url.removesuffix("/commit/")
        export.write(history, results, benchmarks, site / "results.csv")
        overview.write(history, site)
        page = site / "index.html"
        tabs = f'<li><a href="overview.html">Overview</a></li>\n{GRID_TAB}'
        page.write_text(page.read_text().replace("<head>", LANDING).replace(GRID_TAB, tabs))
        try:
            offline.localize(site)
        except UserError as error:
            log.warning(f"The dashboard keeps asv's links and needs the internet: {error}")
