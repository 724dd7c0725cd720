import functools
import http.server
import threading

import pytest
from playwright.sync_api import sync_playwright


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
    contexts = {
        scripts: browser.new_context(java_script_enabled=scripts) for scripts in (True, False)
    }

    def open_site(site, address="", width=1200, scripts=True):
        handler = functools.partial(Quiet, directory=site.parent)
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        root = f"http://127.0.0.1:{server.server_port}/{site.name}/"

        def block(route):
            problems.append(route.request.url)
            route.abort()

        page = contexts[scripts].new_page()
        page.set_default_timeout(90_000)
        page.set_viewport_size({"width": width, "height": 900})
        page.route(lambda url: not url.startswith(root), block)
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
