"""A small part of each release's results/, beside the CSV files that that release made of it.

Each folder in releases/ is named for the release's commit. They are never edited.
"""

import csv
import shutil
from collections import Counter
from pathlib import Path

import pytest

from loaderbench.history.store import Store
from loaderbench.site.publish import publish

RELEASES = Path(__file__).with_name("releases")


@pytest.fixture(scope="module", params=["8255cd9", "bdb7b13", "4718605"])
def release(request):
    return RELEASES / request.param


@pytest.fixture(scope="module")
def site(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp(release.name)
    publish(None, shutil.copytree(release / "results", folder / "results"), folder / "site")
    return folder / "site"


def rows(file):
    with file.open(newline="") as text:
        return list(csv.DictReader(text))


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.json*")}


def test_all_that_the_release_exported_is_exported_today(release, site):
    for file in {release / "results.csv", *release.glob("*.csv")}:
        then = rows(file)
        now = ([row[column] for column in then[0]] for row in rows(site / file.name))
        assert Counter(map(tuple, now)) == Counter(tuple(row.values()) for row in then), file.name


def test_every_result_is_drawn_and_the_slower_import_is_found(release, site):
    assert not Store(release / "results").damaged()
    assert "Not drawn" not in (site / "overview.html").read_text()
    results = rows(release / "results.csv")
    for benchmark in {row["benchmark"] for row in results if row["outcome"] == "ok"}:
        assert "<svg" in (site / f"benchmarks/{benchmark}.html").read_text()
    found = {(row["commit"][:8], row["case"]) for row in rows(site / "findings.csv")}
    assert ("002ae390", "interpolators.Import.time_import") in found


def test_publishing_leaves_the_results_as_they_are(release, site):
    assert contents(site.with_name("results")) == contents(release / "results")
