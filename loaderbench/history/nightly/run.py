"""One nightly run: what is done in which order, within the budget."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from loaderbench import clock, git
from loaderbench.cases import Case, matches
from loaderbench.errors import UserError
from loaderbench.folders import digest, write_atomically
from loaderbench.gate import engine
from loaderbench.gate.queue.timer import SECONDS_A_CASE
from loaderbench.gate.verdicts import Verdict
from loaderbench.history import steps
from loaderbench.history.commits import commits_of, remembered
from loaderbench.history.entries import Baseline, Commit, Confirmation, Origin, ReportedFinding
from loaderbench.history.nightly.measure import Measurer
from loaderbench.history.nightly.report import Reporter
from loaderbench.history.nightly.review import ATTEMPTS, Question, Review
from loaderbench.history.nightly.summary import NightlySummary
from loaderbench.history.rows import NO_REASON, note_on
from loaderbench.history.scheduler import Scheduler
from loaderbench.history.store import LISTING, RESULT_FILES, Store
from loaderbench.progress import Progress
from loaderbench.project import Project
from loaderbench.units import plural

# The least slowdown that alarms, as a share of the time. It is above that of `compare`, because
# nobody asked for this comparison, so an alarm must be worth reading.
THRESHOLD = 0.05
LEAST_CASES = 8  # cases compared with their baselines whatever the budget, so that alarms do come
LEAST_SECONDS = 30  # seconds allowed for a comparison of few cases, so that noise can average out
# experanto's first commit that reads today's file format. Most cases fail on those before it.
OLDEST_SUPPORTED = "2c91107882a30d4f2648df10b3def83610153a05"


@dataclass(frozen=True)
class NightlyRequest:
    """The arguments of `loaderbench nightly`."""

    project: Project
    results: Path
    html: Path | None = None
    revisions: str = "HEAD"
    patterns: Sequence[str] = ()
    budget: float | None = None
    shard: tuple[int, int] = (1, 1)
    every_commit: bool = False


def nightly(
    request: NightlyRequest,
    say: Progress,
    show: Progress,
    publish: Callable[[Project, Path, Path], object],
) -> int:
    """Measure, compare and publish, and return the exit status.

    Progress goes to `say`, and the Markdown summary to `show`.
    """
    project, results = request.project, request.results.resolve()
    engine.check(request.patterns, request.budget, THRESHOLD)
    deadline = clock.monotonic() + (request.budget or math.inf)
    commits = git.commits_in(project.clone, request.revisions)
    work = project.home / "nightly" / digest(results)
    html = (request.html or (work if request.shard[1] > 1 else project.home) / "html").resolve()
    if html.is_relative_to(results) or results.is_relative_to(html):
        raise UserError("one of --results and --html lies in the other. Name separate folders.")
    store = Store(results, project.extras)
    with store.opened_for(Origin(*project.origin)) as remarks:
        say(f"Library: {project.description}\nResults: {results}")
        measurer = Measurer(project, store, work)
        suite = list(measurer.cases.values())
        cases = _selected([*suite, *project.scenarios], request)
        store.claim(Origin(*project.origin), suite, trusted=results == project.results().resolve())
        store.save(LISTING, measurer.listing)
        summary = NightlySummary(
            project.title, project.commit_url, measurer.machine, remarks=remarks
        )
        source = remembered(project, work / "commits.git")
        night = Night(source, measurer, cases, summary, deadline, say)
        night.choose(commits_of(project, store.read(Commit)), commits, request.every_commit)
        _noting_errors(summary, night.work)
        night.conclude()
        if store.names(RESULT_FILES):
            say(f"Publishing to {html}")
            _noting_errors(summary, partial(publish, project, results, html))
        show(summary.markdown())
        site = html if (html / "asv.js").exists() else work  # only a dashboard may lie in html
        write_atomically(site / "nightly.md", summary.markdown())
        write_atomically(site / "nightly.json", summary.to_json())
        say(f"The summary is nightly.md and nightly.json in {site}")
        night.acknowledge()  # last, so that a kill repeats an alarm and never loses one
        return summary.exit_code


def _noting_errors(summary: NightlySummary, step: Callable[[], object]) -> None:
    """Run a step, and put its error in the summary, so that earlier findings are still reported."""
    try:
        step()
    except (UserError, OSError) as error:
        summary.errors.append(str(error))


def _selected(cases: list[Case], request: NightlyRequest) -> list[Case]:
    """Return the cases that match the request's patterns and fall to its shard."""
    patterns, (index, count) = request.patterns, request.shard
    if not (matching := [case for case in cases if matches(case.name, patterns)]):
        modules = ", ".join(sorted({case.benchmark.partition(".")[0] for case in cases}))
        raise UserError(f"no benchmark matches {' or '.join(patterns)!r}. Try one of: {modules}")
    # By the name alone, so that adding a benchmark moves no other to another machine.
    return [case for case in matching if zlib.crc32(case.benchmark.encode()) % count + 1 == index]


class Night:
    """The state of one nightly run. Call `choose`, `work`, `conclude` and `acknowledge` in turn."""

    def __init__(
        self,
        source: Project,
        measurer: Measurer,
        cases: list[Case],
        summary: NightlySummary,
        deadline: float,
        say: Progress,
    ) -> None:
        self.source, self.measurer, self.summary = source, measurer, summary
        self.cases = [case for case in cases if not case.is_scenario]  # those that asv measures
        self.deadline, self.say, self.store = deadline, say, measurer.store
        self.watched = [case for case in cases if not (case.is_control or case.is_count)]
        self.baselines = {baseline.case: baseline for baseline in self.store.read(Baseline)}
        self.earlier = list(filter(self._is_current, self.store.read(Confirmation)))
        self.behind: set[str] = set()  # the cases whose baseline was not at head when we began
        self.answers: list[Confirmation] = []
        self.details: dict[tuple[str, str, str], Verdict] = {}  # of those answers

    def choose(self, line: list[Commit], commits: list[str], every_commit: bool) -> None:
        """Record the branch's `line` of commits, and choose which of `commits` to measure.

        `commits` is the requested range, newest first. The head is the newest of them that changes
        the library.
        """
        if dropped := {c.hash for c in self.store.read(Commit)} - {c.hash for c in line}:
            self.summary.remarks.append(
                f"The branch was rewritten, and has lost {plural(len(dropped), 'commit')}. "
                "Their results stay, and are in the dashboard's results.csv."
            )
        self.store.write(Commit, line)
        passed = {commit.hash for commit in line if commit.passed_over}
        if OLDEST_SUPPORTED in commits:
            passed.update(commits[commits.index(OLDEST_SUPPORTED) + 1 :])
        self.line, self.commits = line, [c for c in commits if every_commit or c not in passed]
        self.head = self.summary.head = next((c for c in commits if c not in passed), None)
        names = "|".join(re.escape(case.name) for case in self.watched)
        self.scheduler = Scheduler(
            self.source, self.store, set(commits), [f"^({names})$"], self.say, self.deadline
        )
        self.available = cache(self.scheduler.has)
        self.summary.passed_over = len(commits) - len(self.commits)
        if not (self.cases or self.watched):
            self.summary.remarks.append("No chosen benchmark falls to this shard.")

    def work(self) -> None:
        """Measure the head, compare it with the baselines, and then turn to older commits."""
        self._set_baselines()  # first, while the last measured commit is still the last
        known = [self.baselines[case.name] for case in self.watched if case.name in self.baselines]
        self.behind = {baseline.case for baseline in known if baseline.commit != self.head}
        self.summary.started = len(self.watched) - len(known)
        cost = 0.0
        if self.head and self._lacking(self.head):
            cost = self._measure(self.head)
            self._set_baselines()
        self._answer_questions()
        for commit in filter(self._lacking, self.commits):
            if self._left() < cost and (self.summary.measured or self.answers):
                break
            cost = self._measure(commit)
        self._answer_questions()
        if not (self.summary.measured or self.answers):  # so that every run makes progress
            self.scheduler.deadline = max(self.deadline, clock.monotonic() + LEAST_SECONDS)
        self.scheduler.settle()

    def conclude(self) -> None:
        """Fill in the summary: the alarms, the other findings, and what is left to do."""
        review, summary = self._review(), self.summary
        raised, asked = self.store.read(ReportedFinding), set(self.answers)
        reporter = Reporter(self.scheduler.history, self.measurer.machine, int(clock.date()))
        for finding in review.findings:
            table = summary.known if review.is_known(finding, raised) else summary.alarms
            table.append(reporter.as_listed(finding))
        measured = {(commit, case.name) for commit in summary.measured for case in self.cases}
        summary.findings = reporter.findings_at(measured | self.scheduler.asked)
        self._report_steps(reporter.steps, {*asked, *self.scheduler.timed})
        summary.undecided = [q for q in review.undecided if review.attempts[q][-1] in asked]
        self._report_coverage(review)
        summary.unsettled = review.unsettled(self.head)
        summary.commits_left = sum(1 for commit in self.commits if self._lacking(commit))
        answered = sum(not answer.is_skipped for answer in self.answers)
        summary.compared = answered + len(self.scheduler.timed) + self.scheduler.examined
        left = review.wanted, self.scheduler.unexamined(), self.scheduler.untimed()
        summary.comparisons_left = sum(map(len, left))
        numbers = (v.get(case.name) for v in self.measurer.values.values() for case in self.cases)
        tried = self.cases and self.commits and not (review.findings or summary.errors)
        if tried and all(number is None for number in numbers):
            summary.errors.append("No case has given a number. The dashboard says why.")

    def _report_coverage(self, review: Review) -> None:
        """Put in the summary what became of each case whose baseline was behind the head."""
        doubts, skipped = dict(review.unchecked), set(review.skipped)
        notes = self.store.notes(self.head or "")
        for name in review.numberless:
            note = note_on(self.measurer.cases[name], notes)
            if note and note.outcome == "skipped":
                skipped.add(name)
            else:
                doubts[name] = f"it fails on both commits: {note.reason if note else NO_REASON}"
        self.summary.checked = len(self.behind.intersection(review.checked))
        self.summary.skipped = sorted(self.behind & skipped)
        self.summary.unchecked = {name: why for name, why in doubts.items() if name in self.behind}

    def _report_steps(self, found: list[steps.StoredChange], asked: set[Confirmation]) -> None:
        """Count all steps in the summary, and list the ones that this run's comparisons timed."""
        self.summary.history = dict(Counter(step.kind for step in found))
        for step in found:
            if step.paired and step.paired in asked:
                self.summary.steps.append(step.paired)
                self.summary.statuses.append(step.status)

    def acknowledge(self) -> None:
        """Store the alarms as raised, and move the baselines of all settled cases to the head."""
        self.store.add(ReportedFinding, self.summary.alarms)
        self._advance(self._review().settled)

    def _is_current(self, entry: Baseline | Confirmation) -> bool:
        """Whether an entry is of its benchmark's present revision."""
        case = self.measurer.cases.get(entry.case)
        return not case or case.revision == entry.revision

    def _left(self) -> float:
        """Return the seconds that are left of the budget."""
        return self.deadline - clock.monotonic()

    def _lacking(self, commit: str) -> list[Case]:
        """Return the chosen cases that this machine has not measured at a commit."""
        return [c for c in self.cases if c.name not in self.measurer.values.get(commit, {})]

    def _measure(self, commit: str) -> float:
        """Have asv measure what a commit lacks, and return the seconds that it took."""
        cases, began = self._lacking(commit), clock.monotonic()
        self.say(f"Measuring {commit[:8]}: {plural(len(cases), 'case')}")
        worked_at = {
            baseline.case: baseline.commit
            for baseline in self.baselines.values()
            if commit == self.head and baseline.value is not None
        }
        self.measurer.measure(commit, cases, worked_at)
        self.scheduler.forget_results()
        self.summary.measured.append(commit)
        return clock.monotonic() - began

    def _review(self) -> Review:
        """Review the head against the baselines, with all answers that are known by now."""
        answers = self.earlier * ATTEMPTS + self.answers  # only a last attempt is stored
        review = Review(self.line, self.measurer.values, answers, self.available)
        if self.head:
            review.check(self.head, self.watched, self.baselines)
        return review

    def _store_settled(self) -> Review:
        """Store the final answers so far, move the settled baselines, and return the review."""
        review = self._review()
        last = {Question(each.base, each.head, each.case): each for each in self.answers}
        telling = (
            answer
            for question, answer in last.items()
            if not (question in review.wanted or answer.is_skipped)
            # That nothing changed is said by the baseline, in far fewer bytes.
            and (answer.verdict != "same" or answer.worse or self._moved(question))
        )
        self.scheduler.add(telling)
        # A case that the summary must name keeps its baseline until that is written.
        found = {*(one.case for one in review.findings), *review.unchecked, *review.skipped}
        self._advance([case for case in review.settled if case not in found])
        return review

    def _next_questions(self, review: Review) -> tuple[list[Question], float]:
        """Return the next questions that fit in the budget, and the seconds to time them for."""
        wanted = review.next_comparison()
        seconds = self._left()
        is_at_head = any(question.head == self.head for question in wanted)
        if not self.answers and (is_at_head or not self.summary.measured):
            seconds = max(seconds, LEAST_CASES * SECONDS_A_CASE)
        seconds = min(seconds, max(LEAST_SECONDS, len(wanted) * SECONDS_A_CASE))
        fitting = wanted[: max(0, int(seconds // SECONDS_A_CASE))]
        return fitting, 0 if review.exact.issuperset(wanted) else seconds

    def _moved(self, question: Question) -> bool:
        """Whether a comparison found other output or counts, so that its time should be kept."""
        return self.details[question].output_changed or bool(self.details[question].work_moved())

    def _answer_questions(self) -> None:
        """Run the comparisons that the review wants, until none is left or the budget ends."""
        questions, seconds = self._next_questions(self._store_settled())
        with self.scheduler.comparing():
            while questions:
                base, head = questions[0].base, questions[0].head
                names = [question.case for question in questions]
                self.say(f"Comparing {base[:8]} and {head[:8]}: {plural(len(names), 'case')}")
                for verdict in self.scheduler.compare(base, head, names, seconds, THRESHOLD):
                    self.answers.append(self.scheduler.confirmation(base, head, verdict))
                    self.details[base, head, verdict.name] = verdict
                questions, seconds = self._next_questions(self._store_settled())

    def _set_baselines(self) -> None:
        """Give each case a usable baseline, if any machine has measured it."""
        baselines, hashes = dict(self.baselines), [commit.hash for commit in self.line]
        for case in self.watched:
            old = baselines.get(case.name)
            is_usable = (
                old
                and self._is_current(old)
                and (old.commit in hashes or self.available(old.commit))
            )
            if baseline := old if is_usable else self._last_measured(case):
                baselines[case.name] = self._within_the_clone(baseline, hashes)
            else:
                baselines.pop(case.name, None)
        self._save(baselines)

    def _last_measured(self, case: Case) -> Baseline | None:
        """Return a baseline at the newest commit where any machine has measured the case."""
        for commit in reversed(self.line):
            values = self.measurer.anywhere.get(commit.hash, {})
            if case.name in values or (values and case.is_scenario):
                value = values.get(case.name)
                return Baseline(case.name, commit.hash, value, clock.date(), case.revision)
        return None

    def _within_the_clone(self, baseline: Baseline, hashes: list[str]) -> Baseline:
        """Move a baseline that a shallow clone lacks to the next commit that it has, and say so."""
        if self.available(baseline.commit):
            return baseline
        later = hashes[hashes.index(baseline.commit) :]
        if not (first := next(filter(self.available, later), None)):
            return baseline  # it is newer than the clone, and waits for it
        remark = (
            f"The clone is too shallow to hold {baseline.commit[:8]}, the last measured commit, so "
            f"changes up to {first[:8]} were not compared. Fetch more of its history."
        )
        if remark not in self.summary.remarks:
            self.summary.remarks.append(remark)
        return replace(baseline, commit=first, date=clock.date())

    def _advance(self, cases: list[str]) -> None:
        """Move these cases' baselines to the head."""
        if head := self.head:
            values, now = self.measurer.values.get(head, {}), clock.date()
            moved = {
                name: replace(self.baselines[name], commit=head, value=values.get(name), date=now)
                for name in cases
                if self.baselines[name].commit != head
            }
            self._save(self.baselines | moved)

    def _save(self, baselines: dict[str, Baseline]) -> None:
        """Make these the baselines, and store them if they changed."""
        if baselines != self.baselines:
            self.store.write(Baseline, baselines.values())
            self.baselines = baselines
