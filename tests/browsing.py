"""The dashboard in Debian's Chromium, for tests and benchmarks."""

import contextlib
import json
import shutil
import threading
import time
import urllib.request

from playwright.sync_api import sync_playwright

from hushfleet_cli.dashboard.server import Dashboard

CHROMIUM = shutil.which("chromium")
PATIENCE_S = 120
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )


@contextlib.contextmanager
def serving(reader, **options):
    with Dashboard(reader, **options) as dashboard:
        server = threading.Thread(target=dashboard.serve, daemon=True)
        server.start()
        yield dashboard
    server.join(PATIENCE_S)


def fetched(url):
    return json.load(DIRECT.open(url))


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def loaded(dashboard, name):
    """Open a device, and wait for all of its history and signal."""
    until(lambda: dashboard.feed.heard and name in dashboard.feed.devices)
    until(lambda: not ((feed := dashboard.feed.open(name)).loading or feed.loading_signal))
    return dashboard.feed.open(name)


def drawn(page):
    """Wait until the page shows the view that its address names."""
    page.wait_for_function(
        "() => document.body.dataset.shown === location.hash", timeout=1000 * PATIENCE_S
    )
