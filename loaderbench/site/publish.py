"""Having asv publish a results folder, with our pages among its own."""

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

from loaderbench import extras, git
from loaderbench.errors import UserError
from loaderbench.folders import SUITE, cache_root, digest, home, refill, require_replaceable
from loaderbench.gate import profiling
from loaderbench.history import series
from loaderbench.history.commits import commits_of
from loaderbench.history.entries import Commit, Origin
from loaderbench.history.store import LISTING, RESULT_FILES, Busy, Store
from loaderbench.history.workspace import as_asv_errors, asv_settings
from loaderbench.project import Project
from loaderbench.project.library import EXPERANTO_COMMITS, ChosenLibrary
from loaderbench.site import (
    asv_pages,
    asv_scripts,
    benchmarks,
    export,
    offline,
    overview,
)
from loaderbench.site import commits as commit_pages
from loaderbench.site.views import Site

SITE = {
    *(file.name for file in Path(asv.__file__).with_name("www").iterdir()),
    *("graphs", "index.json", "info.json", "regressions.json", "regressions.xml"),
    *("vendor", "overview.html", "results.csv", "profiles", "nightly.md", "nightly.json"),
    *("benchmarks", "steps.csv", "findings.csv", "commits", "compare.html"),
}
OFF_BRANCH = (
    "no readable result is of a commit on this branch. Check out the branch that was measured, "
    "or choose its clone with: loaderbench use PATH"
)


def publish(project: Project | None, results: Path, html: Path) -> None:
    """Replace the site in `html`, once the new one is whole. With no project, no clone is read."""
    html, store = html.resolve(), Store(results)
    require_replaceable(html, "asv.js", SITE)
    if not (store.names(LISTING) and store.names(RESULT_FILES)):
        raise UserError(
            f"there are no results in {results}. Measure some with `asv run` or `loaderbench "
            "nightly`, or show the recorded ones with: loaderbench publish --recorded"
        )
    if not (commits := _commits(project, store)):
        raise UserError(
            f"{results} has no list of commits. Run `loaderbench publish` once with the clone."
        )
    ours = {"dvcs": Recorded.dvcs, "repo": (project, commits), "results_dir": str(results)}
    benchmark_dir = project.benchmark_dir if project else SUITE / "benchmarks"

    def build(folder: Path) -> None:
        folders = {"html_dir": str(folder), "benchmark_dir": str(benchmark_dir)}
        Publish.run(Config.from_json(asv_settings() | ours | folders), pull=False)

    with FileLock(cache_root() / f"publish-{digest(html)}.lock"):
        try:
            refill(html, build)
        except util.UserError as error:
            raise UserError(f"{error}\nRestore or remove that file, and publish again.") from None
        except RecursionError:  # asv names any other file that it cannot read
            damaged = ", ".join(map(str, store.damaged())) or "a file"
            raise UserError(
                f"{damaged} in {results} is nested too deeply. Restore or remove it."
            ) from None


def _commits(project: Project | None, store: Store) -> list[Commit]:
    """Return the commits to show, and record the clone's new ones. No recorded one is removed."""
    recorded = store.read(Commit)
    if not project:
        return recorded
    known = {c.hash[:8] for c in recorded} | {name.name[:8] for name in store.names(RESULT_FILES)}
    related = any(commit.hash[:8] in known for commit in commits_of(project))
    if not related and not git.is_shallow(project.clone):
        raise UserError(OFF_BRANCH)
    commits = commits_of(project, recorded)
    if not {commit.hash for commit in commits} >= {commit.hash for commit in recorded}:
        log.warning(f"The clone is on another branch than {Commit.FILE}, which stays as it is.")
    elif related and commits != recorded:
        try:
            with store.locked():
                for remark in store.repair():
                    log.warning(remark)
                store.write(Commit, commits_of(project, store.read(Commit)))
        except (Busy, OSError) as error:
            log.warning(f"The clone's new commits are shown, but not recorded: {error}")
    return commits


class Recorded(Repo):
    """A stand-in for asv's repository, made from the list of commits in the results.

    It has only what publishing needs. Unlike git it knows the commits that a shallow clone lacks,
    and starts no process for a range.
    """

    dvcs = "loaderbench-recorded"

    def __init__(self, source: tuple[Project | None, list[Commit]], _mirror: str) -> None:
        self.project, self.commits = source
        self._default_branch = git.branch(self.project.clone) if self.project else "recorded"
        self._hashes = [commit.hash for commit in self.commits]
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
    """Adds our pages to asv's site. asv calls it on every publish, plain `asv publish` too."""

    name = "overview"
    button_label = description = ""
    order = 99  # after asv's own, some of whose files it replaces

    @classmethod
    def publish(cls, conf: Config, repo: Any, listing: Any, graphs: Any, revisions: Any) -> None:
        """Write our pages and CSV files, make asv's pages agree with them, and make all offline."""
        site, project = Path(conf.html_dir), repo.project
        with as_asv_errors():
            store = Store(Path(conf.results_dir), extras.read(Path(conf.benchmark_dir).resolve()))
            commits = repo.commits if isinstance(repo, Recorded) else _commits(project, store)
            shown, about = series.load(store, commits, revisions), _about(project, store)
            remarks = shown.left_out + [
                f"{name} in the results is damaged, so results may be missing here. Restore it, "
                "or let `loaderbench nightly` set it aside and write it again."
                for name in store.damaged()
            ]
        for remark in remarks:
            log.warning(remark)
        conf.project, conf.show_commit_url = about["title"], about["commit_url"]
        conf.project_url = conf.show_commit_url.removesuffix("/commit/")
        about["call_graphs"] = profiling.copy(
            project.profiles if project else home() / "profiles",
            site / "profiles",
            about["package"],
        )
        pages = Site(site, shown, about, store.suite())
        described = benchmarks.descriptions(Path(conf.benchmark_dir))
        export.write(pages, store)
        overview.write(pages, remarks=remarks, described=described)
        benchmarks.write(pages, described)
        commit_pages.write(pages)
        asv_pages.align(pages, conf, listing, graphs, revisions)
        asv_scripts.edit(site, pages.pages)
        try:
            offline.localize(site)
        except UserError as error:
            log.warning(f"The dashboard keeps asv's links and needs the internet: {error}")


def _about(project: Project | None, store: Store) -> dict[str, Any]:
    """Return what the pages say of the library. Only a clone knows the commits' subjects."""
    if not project:
        package = next((origin.library for origin in store.read(Origin)), "experanto")
        url = EXPERANTO_COMMITS if package == "experanto" else "#"
        return {
            "package": package,
            "title": package,
            "commit_url": url,
            "subjects": {},
            "bundled": True,
        }
    subjects = dict(line.split(" ", 1) for line in git.log(project.clone, "%H %s"))
    return {
        "package": project.name,
        "title": project.title,
        "commit_url": project.commit_url,
        "subjects": subjects,
        "bundled": isinstance(project, ChosenLibrary),  # its suite has panels of its own
        "example": isinstance(project, ChosenLibrary) and not project.path,
    }
