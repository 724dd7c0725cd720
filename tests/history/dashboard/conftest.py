import functools
import http.server
import json
import math
import threading

import pytest
from playwright.sync_api import sync_playwright

from harness.history import record


@pytest.fixture(scope="module")
def browser(program):
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def visit(browser):
    """Opens a site under a sub-path, with all else blocked, and holds it to needing no more."""
    problems, servers = [], []
    context = browser.new_context()

    def open_site(site, address="", width=1200):
        handler = functools.partial(Quiet, directory=site.parent)
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        root = f"http://127.0.0.1:{server.server_port}/{site.name}/"

        def block(route):
            problems.append(route.request.url)
            route.abort()

        page = context.new_page()
        page.set_default_timeout(90_000)
        page.set_viewport_size({"width": width, "height": 900})
        page.route(lambda url: not url.startswith(root), block)
        page.on("pageerror", problems.append)
        page.goto(root + address)
        return page

    yield open_site
    context.close()
    for server in servers:
        server.shutdown()
        server.server_close()
    assert not problems


class Results:
    """A results folder in asv's format, with made-up numbers."""

    def __init__(self, folder):
        self.folder, self.benchmarks = folder, {}
        self.hashes = [f"{number:02x}" * 20 for number in range(40)]
        self.commits()

    def commits(self, passed_over=()):
        entries = [
            record.Commit(commit, 1_700_000_000 + place, 100 + place, place in passed_over)
            for place, commit in enumerate(self.hashes)
        ]
        record.write(self.folder, record.Commit, entries)

    def add(self, name, series, unit="seconds", machine="box", version="1"):
        """`series` is one value a commit, or a mapping from a parameter's value to such a list."""
        named = isinstance(series, dict)
        params = [list(map(repr, series))] if named else []
        self.benchmarks[name] = {
            **{"name": name, "unit": unit, "type": "track", "code": "", "version": "1"},
            **{"params": params, "param_names": ["variant"] * named},
        }
        about = {"machine": machine, "cpu": "Abacus", "num_cpu": "2"}
        (self.folder / machine).mkdir(exist_ok=True)
        (self.folder / machine / "machine.json").write_text(json.dumps(about | {"version": 1}))
        (self.folder / "benchmarks.json").write_text(json.dumps(self.benchmarks | {"version": 2}))
        rows = zip(*(series.values() if named else [series]), strict=True)
        for commit, values in zip(self.hashes, rows, strict=False):
            file = self.folder / machine / f"{commit[:8]}-env.json"
            stored = json.loads(file.read_text())["results"] if file.exists() else {}
            if not all(value is not None and math.isnan(value) for value in values):
                stored[name] = [values, params, version, 1_750_000_000_000]
            content = {
                **{"commit_hash": commit, "date": 1_700_000_000_000, "params": about},
                **{"env_name": "env", "python": "3", "requirements": {}, "version": 2},
                **{"result_columns": ["result", "params", "version", "started_at"]},
            }
            file.write_text(json.dumps(content | {"results": stored}))

    def paired(self, case, base, head, ratio, verdict, output_changed=False):
        commits = self.hashes[base], self.hashes[head]
        run = record.Confirmation(
            *commits, case, ratio, None, None, verdict, output_changed, "box", 1
        )
        record.add(self.folder, record.Confirmation, [run])


@pytest.fixture
def results(home):
    return Results(home / "results")
