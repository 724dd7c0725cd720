import functools
import http.server
import re
import threading

import pytest

from tests.support.history import loaderbench  # noqa: F401


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def tabs(browser, tmp_path_factory):
    """Gives a server of all tests' folders, and one tab with scripts and one without.

    Starting a tab takes longer than most tests do, so they share these.
    """
    handler = functools.partial(Quiet, directory=tmp_path_factory.getbasetemp())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server, functools.cache(lambda on: browser.new_page(java_script_enabled=on))
        server.shutdown()


@pytest.fixture
def visit(tabs, tmp_path_factory):
    """Opens a site under a sub-path, with all else blocked, and holds it to needing no more."""
    (server, tab), problems, used = tabs, [], set()

    def block(route):
        problems.append(route.request.url)
        route.abort()

    def note(error):
        problems.append(error)

    def open_site(site, address="", width=1200, scripts=True):
        path = site.relative_to(tmp_path_factory.getbasetemp())
        root, page = f"http://127.0.0.1:{server.server_port}/{path}/", tab(scripts)
        if page not in used:
            used.add(page)
            page.on("pageerror", note)
        page.set_default_timeout(90_000)
        page.set_viewport_size({"width": width, "height": 900})
        page.unroute_all()
        page.route(re.compile(f"^(?!{re.escape(root)})"), block)
        page.goto(root + address)
        return page

    yield open_site
    for page in used:
        page.goto("about:blank")
        page.remove_listener("pageerror", note)
    assert not problems
