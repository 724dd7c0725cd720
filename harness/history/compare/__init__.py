"""Verdicts on a change, from two revisions that are measured in turns over fresh processes."""

from harness.history.compare.driver import compare
from harness.history.compare.render import markdown
from harness.history.compare.results import Bisection, CaseResult, Comparison, Step
from harness.history.compare.search import bisect

__all__ = ["Bisection", "CaseResult", "Comparison", "Step", "bisect", "compare", "markdown"]
