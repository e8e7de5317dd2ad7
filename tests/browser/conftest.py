"""Writes reports with the command, and opens them in Chromium."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
LOWER = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug" / "lower"


@pytest.fixture(scope="session")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "put chromium on the PATH, or name it in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, ignore_default_args=["--hide-scrollbars"])


@pytest.fixture
def lower(tmp_path):
    """Runs the command on a file of `examples/`, or on a program's text."""

    def run(model, *options):
        is_text = model.startswith("fn ")
        path = tmp_path / "model.uf" if is_text else ROOT / "examples" / model
        if is_text:
            path.write_text(model, encoding="utf-8")
        done = subprocess.run([LOWER, path, *options], cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def report(browser, lower, tmp_path):
    """Opens a model's report. An error in a script, a dialog or a request for anything else fails the test."""
    context = browser.new_context(viewport={"width": 1400, "height": 900}, offline=True)
    context.set_default_timeout(20_000)
    file = tmp_path / "report.html"
    faults = []

    def open_report(model, *options):
        lower(model, *options, "-o", file)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(file.as_uri()) or faults.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_report
    context.close()
    assert not faults
