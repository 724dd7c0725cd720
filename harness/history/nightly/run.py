"""One nightly run: what is done in which order, within the budget."""

import math
import re
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

from harness import notes, synthetic
from harness.errors import UserError
from harness.folders import home, write_atomically
from harness.history import dashboard, git, packages, record
from harness.history.choice import Choice
from harness.history.compare import driver
from harness.history.nightly import clone, folder, stored
from harness.history.nightly.measure import Measurer
from harness.history.nightly.review import ATTEMPTS, Finding, Question, Review
from harness.history.nightly.summary import Summary
from harness.history.record import Alarm, Confirmation, Mark

THRESHOLD = 0.05  # above compare's own: nobody asked, so an alarm must be worth reading
STEP_THRESHOLD = 0.1  # half of a stored step: ruling that out refutes it
LEAST_CASES = 8  # are compared with their marks whatever the budget, so that alarms do come
# experanto's first commit that reads today's file format. Most cases fail on those before it.
OLDEST_SUPPORTED = "2c91107882a30d4f2648df10b3def83610153a05"


@dataclass(frozen=True)
class Request:
    choice: Choice
    results: Path
    html: Path | None = None
    revisions: str = "HEAD"
    patterns: Sequence[str] = ()
    budget: float | None = None
    shard: tuple[int, int] = (1, 1)
    every_commit: bool = False


def nightly(request: Request, say: Callable[[str], object], show: Callable[[str], object]) -> int:
    """Run, with progress to `say` and the Markdown summary to `show`. Returns the exit status."""
    choice, results = request.choice, request.results.resolve()
    driver.check(request.patterns, request.budget, THRESHOLD)
    deadline = time.monotonic() + (request.budget or math.inf)
    commits = clone.commits_in(choice.clone, request.revisions)
    work = home() / ".asv/nightly" / packages.digest(results)
    html = (request.html or (work if request.shard[1] > 1 else home() / ".asv") / "html").resolve()
    if html.is_relative_to(results) or results.is_relative_to(html):
        raise UserError("one of --results and --html lies in the other. Name separate folders.")
    library = choice.package if choice.path else f"bundled {choice.package}"
    origin = record.Origin(library, synthetic.chosen_size().name)
    with folder.held(results, origin) as remarks:
        say(f"Library: {choice.description}\nResults: {results}")
        measurer = Measurer(choice, results, work)
        cases = _selected(list(measurer.cases.values()), request)
        folder.claim(results, origin, list(measurer.cases.values()))
        measurer.save_listing()
        summary = Summary(choice.title, choice.commit_url, measurer.machine, remarks=remarks)
        source = clone.remembered(choice, work / "commits.git")
        night = Night(source, measurer, cases, summary, deadline, say)
        night.choose(record.save_commits(results, choice.clone), commits, request.every_commit)
        _noting_errors(summary, night.work)
        night.conclude()
        if any(results.glob(stored.RESULT_FILES)):
            say(f"Publishing to {html}")
            _noting_errors(summary, partial(dashboard.publish, choice, results, html))
        show(summary.markdown())
        site = html if (html / "asv.js").exists() else work  # only a dashboard may lie in html
        write_atomically(site / "nightly.md", summary.markdown())
        write_atomically(site / "nightly.json", summary.to_json())
        say(f"The summary is nightly.md and nightly.json in {site}")
        night.acknowledge()  # last, so that a kill repeats an alarm and never loses one
        return summary.exit_code


def _noting_errors(summary: Summary, step: Callable[[], object]) -> None:
    """What was found before an error is still reported."""
    try:
        step()
    except (UserError, OSError) as error:
        summary.errors.append(str(error))


def _selected(cases: list[stored.Case], request: Request) -> list[stored.Case]:
    patterns, (index, count) = request.patterns or [""], request.shard
    matching = [case for case in cases if any(re.search(each, case.name) for each in patterns)]
    if not matching:
        modules = ", ".join(sorted({case.benchmark.partition(".")[0] for case in cases}))
        raise UserError(f"no benchmark matches {' or '.join(patterns)!r}. Try one of: {modules}")
    return [case for case in matching if case.shard(count) == index]


class Night:
    def __init__(
        self,
        source: Choice,
        measurer: Measurer,
        cases: list[stored.Case],
        summary: Summary,
        deadline: float,
        say: Callable[[str], object],
    ) -> None:
        self.source, self.measurer, self.cases, self.summary = source, measurer, cases, summary
        self.deadline, self.say, self.results = deadline, say, measurer.results
        self.watched = [case for case in cases if not case.control]
        self.available = cache(lambda commit: bool(git.find(source.clone, commit)))
        self.marks = {mark.case: mark for mark in record.read(self.results, Mark)}
        self.earlier, self.answers = record.read(self.results, Confirmation), list[Confirmation]()

    def choose(self, line: list[record.Commit], commits: list[str], every_commit: bool) -> None:
        passed = {commit.hash for commit in line if commit.passed_over}
        if OLDEST_SUPPORTED in commits:
            passed.update(commits[commits.index(OLDEST_SUPPORTED) + 1 :])
        self.line, self.commits = line, [c for c in commits if every_commit or c not in passed]
        self.head = self.summary.head = next((c for c in commits if c not in passed), None)
        self.summary.passed_over = len(commits) - len(self.commits)
        if not self.cases:
            self.summary.remarks.append("No chosen benchmark falls to this shard.")

    def work(self) -> None:
        self._set_marks()  # before anything new is stored, while the last measured commit is last
        cost = 0.0
        if self.head and self._lacking(self.head):
            cost = self._measure(self.head)
            self._set_marks()
        self._answer_questions(steps=False)
        for commit in filter(self._lacking, self.commits):
            if self._left() < cost and (self.summary.measured or self.answers):
                break
            cost = self._measure(commit)
        self._answer_questions(steps=True)

    def conclude(self) -> None:
        review, summary = self._review(), self.summary
        alarms, asked = record.read(self.results, Alarm), set(self.answers)
        for finding in review.findings:
            known = review.is_known(finding, alarms)
            (summary.known if known else summary.alarms).append(self._explained(finding))
        summary.steps = [step for step in review.steps.values() if step and step in asked]
        summary.undecided = [q for q in review.undecided if review.attempts[q][-1] in asked]
        summary.commits_left = sum(map(bool, map(self._lacking, self.commits)))
        summary.compared, summary.comparisons_left = len(self.answers), len(review.wanted)
        numbers = (v.get(case.name) for v in self.measurer.values.values() for case in self.cases)
        tried = self.cases and self.commits and not (review.findings or summary.errors)
        if tried and all(number is None for number in numbers):
            summary.errors.append("No case has given a number. The dashboard says why.")

    def acknowledge(self) -> None:
        machine, now = self.measurer.machine, int(time.time())
        new = (
            Alarm(f.base, f.head, f.case, f.kind, f.ratio, machine, now)
            for f in self.summary.alarms
        )
        record.add(self.results, Alarm, new)
        self._advance(self._review().checked)

    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _lacking(self, commit: str) -> list[stored.Case]:
        return [c for c in self.cases if c.name not in self.measurer.values.get(commit, {})]

    def _measure(self, commit: str) -> float:
        cases, began = self._lacking(commit), time.monotonic()
        self.say(f"Measuring {commit[:8]}: {len(cases)} cases")
        worked_at = {
            mark.case: mark.commit
            for mark in self.marks.values()
            if commit == self.head and mark.value is not None
        }
        self.measurer.measure(commit, cases, worked_at)
        self.summary.measured.append(commit)
        return time.monotonic() - began

    def _review(self) -> Review:
        answers = self.earlier * ATTEMPTS + self.answers  # only a last attempt is stored
        review = Review(self.line, self.measurer.values, answers, self.available)
        if self.head:
            review.check(self.head, self.watched, self.marks)
        review.confirm_steps(set(self.commits), self.watched)
        return review

    def _questions(self, steps: bool) -> tuple[list[Question], float, float]:
        """Store what is settled. Returns questions on one pair, their seconds and threshold."""
        review = self._review()
        last = {Question(each.base, each.head, each.case): each for each in self.answers}
        telling = (
            answer
            for question, answer in last.items()
            if question not in review.wanted
            # That nothing changed is said by the mark, in far fewer bytes.
            and (answer.verdict != "same" or answer.output_changed or question in review.steps)
        )
        record.add(self.results, Confirmation, telling)
        found = {finding.case for finding in review.findings}
        self._advance([case for case in review.checked if case not in found])
        allowed = review.next_comparison(steps)
        seconds = self._left()
        newest = any(question.head == self.head for question in allowed)
        if not self.answers and (newest or not self.summary.measured):
            seconds = max(seconds, LEAST_CASES * driver.SECONDS_A_CASE)
        needed = [driver.SECONDS_A_CASE * shares for shares in accumulate(allowed.values())]
        seconds = min(seconds, max([driver.LEAST_BUDGET, *needed]))
        fitting = list(allowed)[: bisect(needed, seconds)]
        return fitting, seconds, THRESHOLD if review.urgent else STEP_THRESHOLD

    def _answer_questions(self, steps: bool) -> None:
        """Those that may raise an alarm, and then with `steps` those about the past."""
        questions, seconds, threshold = self._questions(steps)
        if not questions:
            return
        # It ends before asv runs again: its pages would count against memory figures.
        with driver.bench(self.source) as bench:
            while questions:
                base, head, names = *questions[0][:2], [question.case for question in questions]
                self.say(f"Comparing {base[:8]} and {head[:8]} in turns: {len(names)} cases")
                result = bench.compare(base, head, names, seconds, threshold, explain=False)
                for case in result.cases:
                    ratio, low, high = (
                        x and round(x, 4) for x in (case.ratio, case.low, case.high)
                    )
                    found = case.name, ratio, low, high, case.verdict, case.output_changed
                    now = int(time.time())
                    self.answers.append(
                        Confirmation(base, head, *found, self.measurer.machine, now)
                    )
                questions, seconds, threshold = self._questions(steps)

    def _set_marks(self) -> None:
        """Start a case at its last measured commit, on any machine, and replace a lost mark."""
        measured, marks = self.measurer.anywhere, dict(self.marks)
        hashes, now = [commit.hash for commit in self.line], time.time()
        for name in (case.name for case in self.watched):
            if name not in marks or not (marks[name].commit in hashes or self._has(marks[name])):
                marks.pop(name, None)
                if last := next((c for c in hashes[::-1] if name in measured.get(c, {})), None):
                    marks[name] = Mark(name, last, measured[last][name], now)
            if name in marks and not self._has(marks[name]):
                lost = marks[name].commit
                first = next(filter(self.available, hashes[hashes.index(lost) :]))
                marks[name] = replace(marks[name], commit=first, date=now)
                remark = (
                    f"The clone is too shallow to hold {lost[:8]}, the last measured commit, so "
                    f"changes up to {first[:8]} were not compared. Fetch more of its history."
                )
                self.summary.remarks += [remark] * (remark not in self.summary.remarks)
        self._save(marks)

    def _has(self, mark: Mark) -> bool:
        return self.available(mark.commit)

    def _advance(self, cases: list[str]) -> None:
        if head := self.head:
            moved = (name for name in cases if self.marks[name].commit != head)
            values, now = self.measurer.values, time.time()
            self._save(self.marks | {c: Mark(c, head, values[head][c], now) for c in moved})

    def _save(self, marks: dict[str, Mark]) -> None:
        if marks != self.marks:
            record.write(self.results, Mark, marks.values())
            self.marks = marks

    def _explained(self, finding: Finding) -> Finding:
        if finding.kind != "stopped":
            return finding
        noted = notes.read(notes.path(self.results, finding.head))
        note = noted.get(self.measurer.cases[finding.case].note)
        if note and note.outcome == "skipped":
            return replace(finding, reason=note.reason)
        return replace(finding, kind="failed", reason=note.reason if note else "no error was seen")
