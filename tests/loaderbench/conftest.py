import functools
import http.server
import json
import math
import platform
import re
import threading

import pytest
from playwright.sync_api import sync_playwright

from loaderbench.history import entries
from loaderbench.history.store import Store
from tests.support.own import own  # noqa: F401

CALLS = {
    "mounts": {"x86_64": 272, "aarch64": 97}[platform.machine()],  # unshare
    "landlock": 444,
}
# As sitecustomize.py, it takes system calls away in the way that a container does.
SECCOMP = """
import ctypes, struct
steps = [(0x20, 0, 0, 0)]
for call in {calls}:
    steps += [(0x15, 0, 1, call), (0x06, 0, 0, 0x50001)]
steps.append((0x06, 0, 0, 0x7FFF0000))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
"""


@pytest.fixture
def kernel_without(tmp_path):
    """Gives the variables under which a command lacks these means of protection."""

    def variables(*mechanisms):
        (site := tmp_path / "site").mkdir(exist_ok=True)
        calls = [CALLS[mechanism] for mechanism in mechanisms]
        (site / "sitecustomize.py").write_text(SECCOMP.format(calls=calls))
        return {"PYTHONPATH": str(site)}

    return variables


class Results:
    """A results folder in asv's format, with made-up numbers."""

    def __init__(self, folder):
        self.folder, self.benchmarks = folder, {}
        self.hashes = [f"{number:02x}" * 20 for number in range(40)]
        self.commits()

    def commits(self, passed_over=()):
        commits = [
            entries.Commit(commit, 1_700_000_000 + place, 100 + place, place in passed_over)
            for place, commit in enumerate(self.hashes)
        ]
        Store(self.folder).write(entries.Commit, commits)

    def add(self, name, series, unit="seconds", machine="box", version="1", varies="variant"):
        """`series` is one value a commit, or a mapping from a parameter's value to such a list."""
        named = isinstance(series, dict)
        params = [list(map(repr, series))] if named else []
        kind = "time" if ".time_" in name else "track"
        self.benchmarks[name] = {
            **{"name": name, "unit": unit, "type": kind, "code": "", "version": "1"},
            **{"params": params, "param_names": [varies] if named else []},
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

    def paired(self, case, base, head, ratio, verdict, changed=False, revision=1, interval=None):
        commits, ends = (self.hashes[base], self.hashes[head]), interval or (None, None)
        run = entries.Confirmation(
            *commits, case, ratio, *ends, verdict, changed, "box", 1, revision
        )
        Store(self.folder).add(entries.Confirmation, [run])

    def exact(self, case, head, reached=True, base=None, **found):
        commits = self.hashes[head - 1 if base is None else base], self.hashes[head]
        entry = entries.ExactEvidence(*commits, "counter", 1, reached, cases=(case,), **found)
        Store(self.folder).add(entries.ExactEvidence, [entry])


@pytest.fixture
def results(home):
    return Results(home / "results")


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
    contexts = {}  # by whether scripts run in it

    def open_site(site, address="", width=1200, scripts=True):
        handler = functools.partial(Quiet, directory=site.parent)
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        root = f"http://127.0.0.1:{server.server_port}/{site.name}/"

        def block(route):
            problems.append(route.request.url)
            route.abort()

        if scripts not in contexts:
            contexts[scripts] = browser.new_context(java_script_enabled=scripts)
        page = contexts[scripts].new_page()
        page.set_default_timeout(90_000)
        page.set_viewport_size({"width": width, "height": 900})
        page.route(re.compile(f"^(?!{re.escape(root)})"), block)
        page.on("pageerror", problems.append)
        page.goto(root + address)
        return page

    yield open_site
    for context in contexts.values():
        context.close()
    for server in servers:
        server.shutdown()
        server.server_close()
    assert not problems
